//! Redacts every text of a verdict and of the evidence behind it.
//!
//! The patterns name every field, so that a new one does not compile until it is dealt with here.

use std::collections::HashMap;

use rankwarden_protocol::{
    CallSite, Case, Citation, Clue, CommState, Fact, Failure, Frame, RankEvidence, ThreadStack,
    TimedOut, TrainerPhase, Verdict, Wait,
};

use super::Secrets;

/// A record with text in it.
pub trait Texts {
    /// Calls `visit` with each text.
    fn each_text(&mut self, visit: &mut dyn FnMut(&mut String));
}

impl Secrets {
    /// Redacts each text of a record.
    pub fn redact_all(&self, record: &mut impl Texts) {
        // Thousands of ranks have the same frames and the same errors.
        let mut known = HashMap::<String, String>::new();
        record.each_text(&mut |text| match known.get(text) {
            Some(redacted) => text.clone_from(redacted),
            None => {
                let redacted = self.redact(text);
                known.insert(std::mem::replace(text, redacted.clone()), redacted);
            }
        });
    }

    /// A copy of a record, with each text redacted.
    pub fn redacted<T: Texts + Clone>(&self, record: &T) -> T {
        let mut copy = record.clone();
        self.redact_all(&mut copy);
        copy
    }
}

impl Texts for String {
    fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
        visit(self);
    }
}

impl<T: Texts> Texts for Option<T> {
    fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
        self.iter_mut().for_each(|it| it.each_text(visit));
    }
}

impl<T: Texts> Texts for Box<T> {
    fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
        T::each_text(self, visit);
    }
}

impl<T: Texts> Texts for Vec<T> {
    fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
        self.iter_mut().for_each(|it| it.each_text(visit));
    }
}

impl Texts for Fact {
    fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
        match self {
            Self::TimedOut(work) => work.each_text(visit),
            Self::Progress { group: name, .. } | Self::Behind { comm: name, .. } => visit(name),
            _ => {}
        }
    }
}

/// For each record, the fields with text in them, and then the others.
macro_rules! texts {
    ($($record:ident { $($text:ident),*; $($other:ident),* })*) => {$(
        impl Texts for $record {
            fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
                let Self { $($text,)* $($other: _,)* } = self;
                $($text.each_text(visit);)*
            }
        }
    )*};
}

texts! {
    Verdict { summary, evidence, node, group, gpu; cause, culprit_ranks, suspect_ranks, action }
    Citation { source, detail; }
    Wait { group; op, seq, waiters, awaited }
    Case { ranks, clues, warnings; world_size, is_size_known, has_stepped, timelines }
    Clue { source, text, fact, node, gpu, advice, failure; ranks, peers, at, age, line, is_uncaught }
    TimedOut { group, op; member, seq, elements, waited }
    RankEvidence {
        node, failure, comms, stack, threads, workers, call_sites, last_call, clues, phase;
        rank, process, quiet, idle, silent, inactive, operations, in_debugger, wrote_files,
        longest_timeout, outside_collectives, gpu, nccl_is_finished, has_untold_call_sites, leaving,
        step
    }
    Failure { message, frames; symptom, cause, origin, is_io }
    ThreadStack { name, frames; }
    CallSite { frame; signature }
    Frame { file, function, code; line }
    CommState { id, name; source, size, local_rank, closed, position, timeout }
    TrainerPhase { name; timeout }
}
