//! Redacts JSON string by string, so that escapes hide nothing and it stays JSON.

use serde_json::Value;

use super::{MARK, Secrets, pairs, replace};

/// How many of a command's earlier arguments can tell that one is secret.
const CONTEXT: usize = 8;

impl Secrets {
    /// Redacts each string of a JSON document, or else all of the text.
    pub fn redact_json(&self, text: &str) -> String {
        let Ok(mut document) = serde_json::from_str::<Value>(text) else {
            return self.redact(text);
        };
        self.redact_value(&mut document);
        document.to_string()
    }

    /// Redacts each string of a document.
    pub fn redact_value(&self, document: &mut Value) {
        self.redact_field("", document);
    }

    fn redact_field(&self, name: &str, value: &mut Value) {
        match value {
            Value::String(text) if pairs::is_secret(name, text) => *text = MARK.into(),
            Value::String(text) => *text = self.redact(text),
            Value::Number(it) if pairs::is_secret(name, &it.to_string()) => *value = MARK.into(),
            Value::Array(items) => self.redact_items(name, items),
            Value::Object(fields) => {
                // As in a container's variables.
                let label = fields.get("name").and_then(Value::as_str).map(String::from);
                for (key, value) in fields {
                    self.redact_field(
                        label.as_ref().filter(|_| key == "value").unwrap_or(key),
                        value,
                    );
                }
            }
            _ => {}
        }
    }

    /// A list may be a command line. Go backwards, so that earlier items are still unredacted.
    fn redact_items(&self, name: &str, mut items: &mut [Value]) {
        while let Some((item, earlier)) = items.split_last_mut() {
            let flag = earlier.last().and_then(Value::as_str);
            let flag = flag.filter(|it| it.starts_with('-') && !it.contains('='));
            if let Value::String(text) = item {
                let words = earlier[earlier.len().saturating_sub(CONTEXT)..].iter();
                let lead: String =
                    words.filter_map(Value::as_str).flat_map(|word| [word, " "]).collect();
                let spans = self.find(&format!("{lead}{text}")).into_iter();
                let own = spans
                    .filter_map(|it| Some(it.start.checked_sub(lead.len())?..it.end - lead.len()));
                *text = match flag.is_some_and(|flag| pairs::is_secret(flag, text)) {
                    true => MARK.into(),
                    false => replace(text, own.collect()),
                };
            }
            self.redact_field(name, item);
            items = earlier;
        }
    }
}
