//! What the name of a variable, a field, a header or a flag says about its value.

use rankwarden_protocol::env;

/// Each name that says anything holds one of these, in any case.
pub const STEMS: &str = "pass|pwd|secret|token|key|auth|credential|cookie|pat|sas|dsn";

/// A word that ends with one of these always names a secret.
const SURE: [&str; 11] = [
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "SECRET",
    "APIKEY",
    "ACCESSKEY",
    "SECRETKEY",
    "PRIVATEKEY",
    "AUTHKEY",
    "AUTHTOKEN",
    "AUTHORIZATION",
];
/// These endings and these whole words have other meanings too.
const ENDINGS: [&str; 4] = ["TOKEN", "SECRETS", "CREDENTIAL", "CREDENTIALS"];
const WORDS: [&str; 9] = ["KEY", "KEYS", "PASS", "PWD", "AUTH", "PAT", "DSN", "SAS", "COOKIE"];
/// After one of these, such a word does name a secret,
const OF_SECRETS: &str = "ACCESS ACCOUNT API APP AUTH BEARER CLIENT DB ENCRYPTION HF HUB LICENCE \
    LICENSE MASTER PRIVATE REFRESH SECRET SECURITY SESSION SIGNING SUBSCRIPTION WANDB";
/// and after one of these it is about a model or a data structure.
const OF_MODELS: &str = "AUDIO BACKWARD CACHE CLS END EOD EOT FIRST FORWARD IMAGE LAST MASK MAX \
    NEW NEXT NUM PER SEP SORT SPECIAL START STOP UNKNOWN VIDEO";
/// A name that ends with one of these only leads to the secret.
const POINTERS: [&str; 12] =
    ["FILE", "PATH", "DIR", "SOCK", "NAME", "HOST", "PORT", "ADDR", "URL", "URI", "TYPE", "MODE"];
/// A name with one of these anywhere is no secret's.
const HARMLESS: [&str; 6] = ["PUBLIC", "BOS", "EOS", "PAD", "UNK", "GPG"];

/// How sure it is that a name's value is secret.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Certainty {
    /// As for `key`, which mostly is a dictionary's.
    Possible,
    /// As for `token`, which can be a piece of text.
    Likely,
    /// As for `password` and `api_key`.
    Sure,
}

pub fn is_secret_variable(name: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    let words: Vec<_> = upper.split(|c: char| !c.is_ascii_alphabetic()).collect();
    (words.iter().any(|word| is_telling(word)) || upper.ends_with("CONNECTION_STRING"))
        && !is_excused(name, &words)
        && name != "PWD"
}

/// `None` if the name does not suggest a secret.
pub fn certainty(name: &str) -> Option<Certainty> {
    let spaced = spaced(name);
    let words: Vec<_> = spaced.split_whitespace().collect();
    let (last, rest) = words.split_last()?;
    let follows = |list: &str| rest.last().is_some_and(|it| list.split(' ').any(|w| w == *it));
    // A variable's name, which no sentence and no model's setting looks like.
    let is_variable = name.contains('_') && !name.contains(|c: char| c.is_ascii_lowercase());
    Some(match *last {
        _ if is_excused(name, &words) || matches!(words[0], "NO" | "HAS" | "IS") => return None,
        _ if SURE.iter().any(|it| last.ends_with(it)) => Certainty::Sure,
        _ if !is_telling(last) => {
            return words.iter().any(|word| is_telling(word)).then_some(Certainty::Possible);
        }
        _ if follows(OF_SECRETS) => Certainty::Sure,
        _ if follows(OF_MODELS) => return None,
        "KEY" if is_variable => Certainty::Likely,
        "KEY" | "KEYS" | "DSN" => Certainty::Possible,
        // A test's result.
        "PASS" if name == "PASS" => Certainty::Possible,
        _ if is_variable => Certainty::Sure,
        _ => Certainty::Likely,
    })
}

fn is_telling(word: &str) -> bool {
    WORDS.contains(&word) || SURE.iter().chain(&ENDINGS).any(|it| word.ends_with(it))
}

fn is_excused(name: &str, words: &[&str]) -> bool {
    words.last().is_some_and(|word| POINTERS.contains(word))
        || words.iter().any(|word| HARMLESS.contains(word))
        || name == env::SECRETS
}

/// `x-apiKey_2` as `X API KEY`.
fn spaced(name: &str) -> String {
    let (mut spaced, mut after_lower) = (String::new(), false);
    for c in name.chars() {
        if after_lower && c.is_ascii_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if c.is_ascii_alphabetic() { c.to_ascii_uppercase() } else { ' ' });
        after_lower = c.is_ascii_lowercase();
    }
    spaced
}
