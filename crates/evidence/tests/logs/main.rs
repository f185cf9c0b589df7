//! Logs in, verdict out: the corpus, its cases with one thing changed, and bad input.

mod corpus;
mod cousins;
mod deepep;
mod endings;
mod health;
mod input;
mod last_error;
mod live;
mod nccl2;
mod prefixes;
mod reports;
mod runs;
mod sharp;
mod site;
mod support;
