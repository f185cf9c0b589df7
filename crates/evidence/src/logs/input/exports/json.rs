//! The fields of one record in JSON, read without building a tree.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::fields::{Field, Fields, Level};

/// Keys that show a collector, although its other keys are ones that any program might use.
const COLLECTORS_KEYS: [&str; 5] =
    ["MESSAGE", "@message", "jsonPayload", "ingestionTime", "kubernetes"];

/// The fields of a text that is one JSON object.
pub fn fields(text: &str) -> Option<Fields> {
    let mut fields = Fields::default();
    read_into(&mut fields, text, Level::Top).then_some(fields)
}

/// Returns whether the text is one whole JSON object.
pub fn read_into(fields: &mut Fields, text: &str, level: Level) -> bool {
    let mut json = serde_json::Deserializer::from_str(text);
    let value = FieldValue { fields, field: Field::Nested(level) };
    text.trim_start().starts_with('{') && value.deserialize(&mut json).is_ok() && json.end().is_ok()
}

/// Reads the value of `key`, which is next in `map`.
pub fn read_value<'de, A: MapAccess<'de>>(
    fields: &mut Fields,
    key: &str,
    level: Level,
    map: &mut A,
) -> Result<(), A::Error> {
    fields.is_collected |= level == Level::Top && COLLECTORS_KEYS.contains(&key);
    let is_path = level == Level::Top && key.contains('.');
    match if is_path { Field::at_path(key) } else { Field::named(key, level) } {
        Some(field) => map.next_value_seed(FieldValue { fields, field }),
        None => map.next_value::<IgnoredAny>().map(drop),
    }
}

/// A value of any type, for one field.
pub struct FieldValue<'a> {
    pub fields: &'a mut Fields,
    pub field: Field,
}

impl<'de> DeserializeSeed<'de> for FieldValue<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl FieldValue<'_> {
    /// A `line` that is a number is a place in the source code, and no message.
    fn number(self, number: impl fmt::Debug) {
        if matches!(self.field, Field::Time(_) | Field::Rank | Field::Host) {
            self.fields.set(self.field, &format!("{number:?}"));
        }
    }
}

impl<'de> Visitor<'de> for FieldValue<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.number(value);
        Ok(())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.number(value);
        Ok(())
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        if !matches!(self.field, Field::Nested(_)) {
            self.fields.set(self.field, value);
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            read_value(self.fields, &key, self.field.inner_level(), &mut map)?;
        }
        Ok(())
    }

    /// The journal gives a message with colours or other control characters as a list of bytes.
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        if !matches!(self.field, Field::Message(_)) {
            return IgnoredAny.visit_seq(list).map(drop);
        }
        let mut bytes = Vec::new();
        while let Some(byte) = list.next_element()? {
            bytes.push(byte);
        }
        self.visit_str(&String::from_utf8_lossy(&bytes))
    }
}
