//! Cases as sets of files that a test can change.

use std::fs;
use std::path::{Path, PathBuf};

use rankwarden_evidence::decode;
use rankwarden_evidence::logs::{Rules, assemble, read};
use rankwarden_protocol::{Clue, Failure, Rank, Verdict};
use serde_json::Value;

/// A cause, the culprits and an action.
pub type Answer = (String, Vec<Rank>, String);

#[derive(Clone, Default)]
pub struct Files(pub Vec<(String, String)>);

pub fn corpus() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/corpus")
}

/// The cases of a folder of the corpus.
pub fn cases(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(corpus().join(folder)).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

pub fn truth(case: &str) -> Answer {
    let truth = fs::read(corpus().join("logs").join(case).join("truth.json")).unwrap();
    let truth: Value = serde_json::from_slice(&truth).unwrap();
    let ranks: Vec<Rank> = serde_json::from_value(truth["culprit_ranks"].clone()).unwrap();
    answer(truth["cause"].as_str().unwrap(), &ranks, truth["action"].as_str().unwrap())
}

pub fn answer(cause: &str, culprits: &[Rank], action: &str) -> Answer {
    (cause.into(), culprits.to_vec(), action.into())
}

pub fn judge(files: impl IntoIterator<Item = (String, Vec<u8>)>, rules: &Rules) -> Verdict {
    let logs =
        files.into_iter().filter_map(|(name, bytes)| read(&name, decode(&bytes[..]), rules).ok());
    rankwarden_diagnosis::diagnose_files(&assemble(logs.collect())).verdict
}

pub fn last_error(output: &str) -> Option<Failure> {
    Rules::builtin().scan_output(0, output).failure
}

pub fn scan_tail(rank: Rank, output: &str) -> Vec<Clue> {
    Rules::builtin().scan_output(rank, output).clues
}

pub fn ras_clues(reply: &str) -> Vec<Clue> {
    let cases = assemble(read("ras", reply.as_bytes(), Rules::builtin()).into_iter().collect());
    cases.into_iter().flat_map(|case| case.clues).collect()
}

pub fn answer_of(verdict: &Verdict) -> Answer {
    answer(&verdict.cause.to_string(), &verdict.culprit_ranks, &verdict.action.to_string())
}

/// Checks the answer for each row.
pub fn hold<const N: usize>(table: [(&str, Files, Answer); N]) {
    let wrong = table.into_iter().filter(|(_, files, want)| files.answer() != *want);
    let wrong: Vec<_> = wrong
        .map(|(what, files, want)| {
            format!("{what}: {:?}, not {want:?}: {}", files.answer(), files.verdict().summary)
        })
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

pub fn log(text: &str) -> Files {
    Files::default().with("job.log", text)
}

/// A traceback from the main module, with `prefix` on each line.
pub fn traceback(prefix: &str, error: &str) -> String {
    let frame = "  File \"/app/train.py\", line 9, in <module>";
    let lines = ["Traceback (most recent call last):", frame, "    main()", error];
    lines.map(|line| format!("{prefix}{line}\n")).concat()
}

/// The same from inside a function, as a program logs an error that it has caught.
pub fn caught(prefix: &str, error: &str) -> String {
    traceback(prefix, error).replace("<module>", "fetch")
}

impl Files {
    pub fn of(case: &str) -> Self {
        let root = corpus().join("logs").join(case);
        let (mut files, mut folders) = (Vec::new(), vec![root.clone()]);
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                let name = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
                match path.is_dir() {
                    true => folders.push(path),
                    false if name == "truth.json" => {}
                    false => files.push((name, fs::read_to_string(path).unwrap())),
                }
            }
        }
        files.sort();
        Self(files)
    }

    pub fn with(mut self, name: &str, text: &str) -> Self {
        self.0.push((name.into(), text.into()));
        self
    }

    pub fn without(mut self, part: &str) -> Self {
        let before = self.0.len();
        self.0.retain(|(name, _)| !name.contains(part));
        assert!(self.0.len() < before, "no file is named like {part}");
        self
    }

    /// Replaces an expression in every file's name and text, where it occurs.
    pub fn rewrite(mut self, pattern: &str, with: &str) -> Self {
        let pattern = regex::Regex::new(pattern).unwrap();
        for text in self.0.iter_mut().flat_map(|(name, text)| [name, text]) {
            *text = pattern.replace_all(text, with).into_owned();
        }
        self
    }

    /// As `rewrite`, where it must occur.
    pub fn change(self, pattern: &str, with: &str) -> Self {
        let changed = self.clone().rewrite(pattern, with);
        assert!(changed.0 != self.0, "{pattern} changes nothing");
        changed
    }

    pub fn bytes(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        self.0.iter().map(|(name, text)| (name.clone(), text.clone().into_bytes()))
    }

    pub fn verdict(&self) -> Verdict {
        judge(self.bytes(), Rules::builtin())
    }

    pub fn answer(&self) -> Answer {
        answer_of(&self.verdict())
    }
}
