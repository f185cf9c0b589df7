//! Logs in, verdict out: the corpus, its cases with one thing changed, and bad input.

mod corpus;
mod cousins;
mod deepep;
mod input;
mod last_error;
mod live;
mod nccl2;
mod sharp;
mod site;
mod support;
