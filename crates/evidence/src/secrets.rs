//! Keeps secrets out of evidence: the values of some variables, and text of well-known shapes.
//!
//! Only the launcher has the trainer's environment, and only the agent reads all that becomes
//! evidence, so the values travel over the link.

use std::fmt;
use std::sync::LazyLock;

use rankwarden_protocol::env;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MARK: &str = "[redacted]";
/// Shorter values turn up in innocent text.
const SHORTEST: usize = 8;
/// The same for one line of a value that has several.
const SHORTEST_LINE: usize = 16;

/// A variable is secret if a word of its name is one of these, or ends with one of the next.
const WORDS: [&str; 9] = ["KEY", "KEYS", "PASS", "PWD", "AUTH", "PAT", "DSN", "SAS", "COOKIE"];
const ENDINGS: [&str; 10] = [
    "TOKEN",
    "SECRET",
    "SECRETS",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "CREDENTIAL",
    "CREDENTIALS",
    "APIKEY",
    "ACCESSKEY",
];
/// Unless its last word says that it only leads to the secret,
const POINTERS: [&str; 12] =
    ["FILE", "PATH", "DIR", "SOCK", "NAME", "HOST", "PORT", "ADDR", "URL", "URI", "TYPE", "MODE"];
/// or any word says that it is none.
const HARMLESS: [&str; 6] = ["PUBLIC", "BOS", "EOS", "PAD", "UNK", "GPG"];

/// What a shape keeps, before and after the secret, is in its groups.
const SHAPES: [&str; 9] = [
    // Either end of a key may have been cut off.
    r"()-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:(?s:.*?)-----END [A-Z ]*-----|(?:\s|\\n)*(?:[\w+/=]{16,}(?:\s|\\n)*)*)",
    r"()(?:[\w+/=]+\r?\n)+-----END [A-Z ]*PRIVATE KEY[A-Z ]*-----",
    r#"(?i)(\bBearer +|\bAuthorization['"]?: *['"]?(?:Basic|Token) +)[\w.~+/=-]{16,}"#,
    r"()\beyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?",
    r#"(://[^\s/:@]*:)[^\s/'"]+(@)"#,
    r#"(?i)([?&;](?:x-amz-|x-goog-)?(?:sig|signature|credential|security-token)=)[^\s&'"]+"#,
    r"()\b(?:hf_[A-Za-z0-9]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{20,}|sk-[\w-]{32,}|AIza[\w-]{35})",
    r#"(?i)((?:password|passwd|passphrase|secret|(?:api|access|account|secret)[_-]?key)(?:=|['"]? *[=:] *b?['"]))[^\s'"&;,]+"#,
    // A token is more often a piece of text.
    r#"(?i)((?:token|password|secret|(?:api|access|secret)[_-]?key)['"]? *[=:] *['"]?)[\w+/=-]{20,}[\w.+/=-]*"#,
];

/// The values to look for, longest first.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Secrets(Vec<String>);

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} secrets", self.0.len())
    }
}

impl Secrets {
    /// Those of this process's environment.
    pub fn of_environment() -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        let variables: Vec<_> = std::env::vars_os().map(|(n, v)| (text(n), text(v))).collect();
        Self::among(&variables, |path| std::path::Path::new(path).exists())
    }

    /// A key in base64 can begin with a slash, so only what `exists` counts as a path.
    fn among(variables: &[(String, String)], exists: impl Fn(&str) -> bool) -> Self {
        let lists = variables.iter().filter(|(name, _)| name == env::SECRETS);
        let listed: Vec<_> = lists.flat_map(|(_, list)| list.split(',')).map(str::trim).collect();
        let is_secret = |(name, value): &&(String, String)| {
            listed.contains(&name.as_str())
                || (looks_secret(name) && !(value.contains('/') && exists(value)))
        };
        let mut values = Vec::new();
        for value in variables.iter().filter(is_secret).map(|(_, value)| value.trim()) {
            // Output may put a prefix before each line.
            let lines = value.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
            values.extend(lines.chain([value]).filter(|it| it.len() >= SHORTEST).map(String::from));
        }
        values.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        values.dedup();
        Self(values)
    }

    /// Replaces each secret in `text`.
    pub fn redact(&self, text: &str) -> String {
        static COMPILED: LazyLock<Vec<Regex>> = LazyLock::new(|| {
            let compile =
                |shape: &&str| Regex::new(&format!("(?-u){shape}")).expect("a valid shape");
            SHAPES.iter().map(compile).collect()
        });
        let mut text = self.0.iter().fold(text.to_owned(), |text, it| text.replace(it, MARK));
        // The text may have been cut short inside a value.
        let end = text.trim_end_matches("...").len();
        if let Some(cut) = self.0.iter().filter_map(|value| overlap(&text[..end], value)).max() {
            text.replace_range(end - cut..end, MARK);
        }
        let replacement = format!("${{1}}{MARK}${{2}}");
        let bytes = COMPILED.iter().fold(text.into_bytes(), |text, shape| {
            shape.replace_all(&text, replacement.as_bytes()).into_owned()
        });
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Redacts each string of a JSON document, in which a value may be escaped, or else all of it.
    pub fn redact_json(&self, text: &str) -> String {
        let Ok(mut document) = serde_json::from_str::<Value>(text) else {
            return self.redact(text);
        };
        let mut left = vec![("", &mut document)];
        while let Some((key, value)) = left.pop() {
            match value {
                Value::String(text) => {
                    // Some shapes know a secret only by its key.
                    let lead = format!("{key}: \"");
                    let both = self.redact(&format!("{lead}{text}"));
                    *text = both.strip_prefix(&lead).unwrap_or(MARK).into();
                }
                Value::Array(items) => left.extend(items.iter_mut().map(|item| (key, item))),
                Value::Object(fields) => left.extend(fields.iter_mut().map(|(k, v)| (&**k, v))),
                _ => {}
            }
        }
        document.to_string()
    }
}

fn looks_secret(name: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    let words: Vec<_> = upper.split(|c: char| !c.is_ascii_alphabetic()).collect();
    let is_telling =
        |word: &&str| WORDS.contains(word) || ENDINGS.iter().any(|it| word.ends_with(it));
    (words.iter().any(is_telling) || upper.ends_with("CONNECTION_STRING"))
        && !words.last().is_some_and(|word| POINTERS.contains(word))
        && !words.iter().any(|word| HARMLESS.contains(word))
        && !["PWD", env::SECRETS].contains(&name)
}

/// The length of the longest beginning of `value` that `text` ends with, if that gives much away.
fn overlap(text: &str, value: &str) -> Option<usize> {
    (SHORTEST..value.len()).rev().find(|at| value.get(..*at).is_some_and(|it| text.ends_with(it)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn among(variables: &[(&str, &str)]) -> Secrets {
        let owned: Vec<_> = variables.iter().map(|(n, v)| (n.to_string(), v.to_string())).collect();
        Secrets::among(&owned, |path| path == "/etc/key.json")
    }

    #[test]
    fn a_variable_is_secret_by_its_name_or_by_the_list() {
        for (name, value, want) in [
            ("HF_TOKEN", "12345678", true),
            ("HF_TOKEN", "1234567", false),
            ("WANDB_API_KEY", "12345678", true),
            ("PGPASSWORD", "12345678", true),
            ("db_pass", "12345678", true),
            ("AWS_SECRET_ACCESS_KEY", "/2345678", true),
            ("AZURE_STORAGE_CONNECTION_STRING", "12345678", true),
            ("LICENCE", "12345678", true),
            ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/key.json", false),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", "/not/there", false),
            ("TOKENIZERS_PARALLELISM", "12345678", false),
            ("MAX_TOKENS", "12345678", false),
            ("EOS_TOKEN", "<|endoftext|>", false),
            ("AUTH_SERVICE_HOST", "10.0.0.100", false),
            ("MONKEY", "12345678", false),
            ("PWD", "/not/there", false),
        ] {
            let secrets = among(&[(name, value), (env::SECRETS, "OTHER, LICENCE")]);
            assert_eq!(secrets.0, Vec::from_iter(want.then_some(value)), "{name}={value}");
        }
    }

    #[test]
    fn values_and_shapes_are_redacted() {
        let lines = "first line of the key\nsecond line of the key";
        let secrets =
            among(&[("A_KEY", "open-sesame"), ("B_KEY", "open-sesame-é2"), ("KEY", lines)]);
        let long = "a1B2".repeat(9);
        for (text, want) in [
            ("open-sesame-é2, open-sesame", "#, #"),
            ("login('open-sesa...", "login('#..."),
            ("[0]: first line of the key\n[0]: second line of the key", "[0]: #\n[0]: #"),
            ("Authorization: Bearer @", "Authorization: Bearer #"),
            ("{'Authorization': 'Basic @=='}", "{'Authorization': 'Basic #'}"),
            ("bad eyJ@.@.@ here", "bad # here"),
            ("postgres://me:p%40ss@db:5432/x", "postgres://me:#@db:5432/x"),
            ("https://s/k?X-Amz-Signature=abc&part=1", "https://s/k?X-Amz-Signature=#&part=1"),
            ("https://s/k?sv=1&sig=a%2Bc'", "https://s/k?sv=1&sig=#'"),
            ("hf_@ AKIAABCDEFGHIJKLMNOP", "# #"),
            ("a\n-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----\nb", "a\n#\nb"),
            ("-----BEGIN PRIVATE KEY-----\n@\nKeyError: 1", "#KeyError: 1"),
            ("@\nAB==\n-----END PRIVATE KEY-----\nb", "#\nb"),
            ("host=a password=hunter2 port=1", "host=a password=# port=1"),
            (r#"{"db_password": "hunter2"}"#, r##"{"db_password": "#"}"##),
            ("access_token: @", "access_token: #"),
        ] {
            let text = if text.contains("://") { text.into() } else { text.replace('@', &long) };
            assert_eq!(secrets.redact(&text), want.replace('#', MARK), "{text}");
        }
    }

    #[test]
    fn what_a_diagnosis_needs_is_left_alone() {
        for text in [
            "Connection closed by peer [127.0.0.1]:9370, tcp://10.0.0.1:29500/a@b",
            "KeyError: 'password'",
            "SyntaxError: unexpected token: end",
            "eos_token='<|endoftext|>', pad_token=tokenizer.eos_token, num_tokens=4096",
            "hf_hub_download(task-specific-parameters-of-the-model-in-use)",
            "the bearer of bad news é",
        ] {
            assert_eq!(Secrets::default().redact(text), text);
        }
    }

    #[test]
    fn a_secret_in_json_is_known_by_its_key() {
        let json = r#"{"db":{"eos_token":"</s>","host":"db-1","password":"hunter2"}}"#;
        assert_eq!(Secrets::default().redact_json(json), json.replace("hunter2", MARK));
    }

    #[test]
    fn a_value_is_found_in_json_however_it_is_escaped() {
        let secrets = among(&[("A_KEY", "quo\"ted-é")]);
        let redacted = secrets.redact_json(r#"{"a": [{"b": "x quo\"ted-\u00e9"}], "n": 1}"#);
        assert_eq!(redacted, r#"{"a":[{"b":"x [redacted]"}],"n":1}"#);
    }
}
