//! Exports that are one JSON document, or several pages of one.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::fields::{Field, Fields, Level};
use super::{Record, json};
use crate::logs::LogError;
use crate::logs::input::MAX_HELD;
use crate::logs::input::lenient::Text;

/// The keys under which replies keep their records.
const LISTS: [&str; 6] = ["events", "logEvents", "results", "entries", "data", "result"];

#[derive(Default)]
pub struct Document {
    pub records: Vec<Record>,
    /// Why the rest could not be read.
    pub error: Option<LogError>,
}

impl Document {
    /// Whether a file that begins so is a JSON document. A log of JSON lines is not.
    pub fn begins(head: &str) -> bool {
        let mut lines = head.lines().filter(|line| !line.trim().is_empty());
        let Some(first) = lines.next().filter(|it| it.trim_start().starts_with(['{', '['])) else {
            return false;
        };
        let Self { records, error } = Self::parse(head);
        if serde_json::from_str::<IgnoredAny>(first).is_ok() && lines.next().is_some() {
            let is_record = json::fields(first).is_some_and(|fields| fields.has_message());
            return !is_record && !Self::parse(first).records.is_empty();
        }
        let is_broken = matches!(error, Some(LogError::Json(error)) if !error.is_eof());
        !is_broken || records.iter().any(|record| record.time.is_some())
    }

    pub fn parse(text: &str) -> Self {
        let mut found = Found::default();
        let mut json = serde_json::Deserializer::from_str(text);
        let mut error = None;
        while error.is_none() && json.end().is_err() {
            error = Node { found: &mut found, row: &mut Fields::default() }
                .deserialize(&mut json)
                .err();
        }
        let is_full = found.size > MAX_HELD;
        let error = error.map(|error| if is_full { LogError::TooLarge } else { error.into() });
        Self { records: found.records, error }
    }
}

#[derive(Default)]
struct Found {
    records: Vec<Record>,
    size: usize,
}

impl Found {
    fn add<E: Error>(&mut self, fields: Fields) -> Result<(), E> {
        if let Some(record) = fields.into_record(self.records.len() as u64 + 1) {
            self.size += record.size();
            self.records.push(record);
        }
        if self.size > MAX_HELD { Err(E::custom("too large")) } else { Ok(()) }
    }
}

/// A record, or anything that holds records.
struct Node<'a> {
    found: &'a mut Found,
    /// Logs Insights gives a record as a list of `{"field": ..., "value": ...}`.
    row: &'a mut Fields,
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

/// Defines a visitor's methods for the scalars that it has no use for.
macro_rules! ignore_scalars {
    () => {
        ignore_scalars!(
            visit_unit(),
            visit_bool(bool),
            visit_i64(i64),
            visit_u64(u64),
            visit_f64(f64),
            visit_str(&str)
        );
    };
    ($($method:ident($($value:ty)?)),*) => {
        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("any value")
        }

        $(fn $method<E: Error>(self $(, _: $value)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = ();

    ignore_scalars!();

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let mut row = Fields::default();
        while list.next_element_seed(Node { found: self.found, row: &mut row })?.is_some() {}
        self.found.add(row)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let (mut fields, mut column, first) = (Fields::default(), None, self.found.records.len());
        let mut is_stream = false;
        while let Some(key) = map.next_key::<String>()? {
            match (key.as_str(), column) {
                ("field", _) => column = map.next_value::<Text>()?.get().and_then(Field::at_path),
                ("value", Some(field)) => {
                    map.next_value_seed(json::FieldValue { fields: self.row, field })?;
                }
                ("values", _) => {
                    is_stream = true;
                    map.next_value_seed(Values { found: self.found, depth: 0 })?;
                }
                (key, _) if LISTS.contains(&key) => {
                    map.next_value_seed(Node { found: self.found, row: &mut Fields::default() })?;
                }
                (key, _) => json::read_value(&mut fields, key, Level::Top, &mut map)?,
            }
        }
        if is_stream {
            let origin = fields.origin();
            let records = self.found.records[first..].iter_mut();
            records.filter(|_| origin.is_some()).for_each(|it| it.origin = origin.clone());
        }
        // A reply's own `message`, beside its records, is about the request.
        if self.found.records.len() > first { Ok(()) } else { self.found.add(fields) }
    }
}

/// The values of a Loki stream, each of them `[time, line]` and perhaps more labels.
struct Values<'a> {
    found: &'a mut Found,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for Values<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Values<'_> {
    type Value = ();

    ignore_scalars!();

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<(), A::Error> {
        IgnoredAny.visit_map(map).map(drop)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        if self.depth == 0 {
            while list.next_element_seed(Values { found: self.found, depth: 1 })?.is_some() {}
            return Ok(());
        }
        let mut fields = Fields::default();
        for field in [Field::Time(0), Field::Message(0)] {
            if list.next_element_seed(json::FieldValue { fields: &mut fields, field })?.is_none() {
                return Ok(());
            }
        }
        IgnoredAny.visit_seq(list)?;
        if fields.time().is_some() { self.found.add(fields) } else { Ok(()) }
    }
}
