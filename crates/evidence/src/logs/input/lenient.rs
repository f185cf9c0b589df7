//! Fields that take a value of any type, in bounded memory.
//!
//! Other tools rewrite documents: numbers become text, and missing parts become `null`. A value of an
//! unexpected type is read as a missing one.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The most bytes that are kept of a text. It is cut again, and more carefully, when it is cited.
const MAX_TEXT: usize = 8 << 10;
/// The most items that are kept of a list, such as the containers of a pod.
const MAX_ITEMS: usize = 64;

/// A scalar, as text.
#[derive(Default)]
pub struct Text(pub Option<String>);

/// A mapping.
pub struct Part<T>(pub Option<T>);

/// The first mappings of a list.
pub struct Parts<T>(pub Vec<T>);

impl Text {
    pub fn new(text: &str) -> Self {
        Self(Some(text[..text.floor_char_boundary(MAX_TEXT)].into()))
    }

    pub fn get(&self) -> Option<&str> {
        self.0.as_deref()
    }

    /// Case is ignored, because YAML reads an unquoted `True` as a boolean.
    pub fn is(&self, word: &str) -> bool {
        self.get().is_some_and(|text| text.eq_ignore_ascii_case(word))
    }
}

impl<T> Part<T> {
    pub fn get(&self) -> Option<&T> {
        self.0.as_ref()
    }
}

impl<T> Parts<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub fn push(&mut self, item: T) {
        if self.0.len() < MAX_ITEMS {
            self.0.push(item);
        }
    }
}

impl<T> Default for Part<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Default for Parts<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

/// A type that is made from one kind of value, and has its default for the other kinds.
pub trait Lenient<'de>: Default {
    fn from_scalar(_: &str) -> Self {
        Self::default()
    }

    fn from_map<A: MapAccess<'de>>(map: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(map).map(|_| Self::default())
    }

    fn from_list<A: SeqAccess<'de>>(list: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| Self::default())
    }
}

pub fn deserialize<'de, T: Lenient<'de>, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    from.deserialize_any(AnyValue(PhantomData))
}

struct AnyValue<T>(PhantomData<T>);

impl<'de, T: Lenient<'de>> Visitor<'de> for AnyValue<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<T, E> {
        Ok(T::default())
    }

    fn visit_none<E: Error>(self) -> Result<T, E> {
        Ok(T::default())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<T, E> {
        self.visit_str(&format!("{value:?}"))
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<T, E> {
        Ok(T::from_scalar(value))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::from_map(map)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<T, A::Error> {
        T::from_list(list)
    }
}

impl Lenient<'_> for Text {
    fn from_scalar(text: &str) -> Self {
        Self::new(text)
    }
}

impl<'de, T: Deserialize<'de>> Lenient<'de> for Part<T> {
    fn from_map<A: MapAccess<'de>>(map: A) -> Result<Self, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(|part| Self(Some(part)))
    }
}

impl<'de, T: Deserialize<'de>> Lenient<'de> for Parts<T> {
    fn from_list<A: SeqAccess<'de>>(mut list: A) -> Result<Self, A::Error> {
        let mut parts = Self::default();
        while let Some(Part(item)) = list.next_element()? {
            item.into_iter().for_each(|item| parts.push(item));
        }
        Ok(parts)
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        deserialize(from)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Part<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        deserialize(from)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Parts<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        deserialize(from)
    }
}
