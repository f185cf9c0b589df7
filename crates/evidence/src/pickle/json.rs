//! JSON into a [`Document`], under the limits of a pickle.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{Document, Error, MAX_DEPTH, MAX_VALUES, Node, Value};

/// Reads JSON into `document`, and returns its outermost value.
pub fn read<'a>(bytes: &[u8], document: &'a mut Document) -> Result<Node<'a>, Error> {
    document.reset(bytes.len())?;
    let mut builder = Builder { document, stack: Vec::new(), depth: 0, refused: None };
    match builder.deserialize(&mut serde_json::Deserializer::from_slice(bytes)) {
        Ok(value) => Ok(document.node(value)),
        Err(error) if error.is_eof() => Err(Error::Truncated),
        Err(error) => Err(builder
            .refused
            .unwrap_or(Error::Json { line: error.line() as u32, column: error.column() as u32 })),
    }
}

struct Builder<'a> {
    document: &'a mut Document,
    stack: Vec<Value>,
    depth: usize,
    refused: Option<Error>,
}

impl Builder<'_> {
    fn refuse<E: de::Error>(&mut self, error: Error) -> E {
        self.refused = Some(error);
        E::custom(error)
    }

    /// Makes a container of the values that `next` gives.
    fn container<E: de::Error>(
        &mut self,
        kind: fn(usize) -> Value,
        mut next: impl FnMut(&mut Self) -> Result<Option<Value>, E>,
    ) -> Result<Value, E> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(self.refuse(Error::Depth));
        }
        let from = self.stack.len();
        while let Some(value) = next(self)? {
            if self.stack.len() >= MAX_VALUES {
                return Err(self.refuse(Error::Values));
            }
            self.stack.push(value);
        }
        self.depth -= 1;
        let made = self.document.add(kind).and_then(|container| {
            self.document.extend(container, &self.stack[from..]).map(|()| container)
        });
        self.stack.truncate(from);
        made.map_err(|error| self.refuse(error))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::None)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(if value { Value::True } else { Value::False })
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.try_into().map_or(Value::None, Value::Int))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value.to_bits()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(self.document.add_text(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        self.container(Value::List, |builder| items.next_element_seed(builder))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<Value, A::Error> {
        let mut is_key = false;
        self.container(Value::Dict, |builder| {
            is_key = !is_key;
            if is_key {
                pairs.next_key_seed(builder)
            } else {
                pairs.next_value_seed(builder).map(Some)
            }
        })
    }
}
