//! Deserializes `i32` fields with errors that say "a whole number" and not "i32".

use std::fmt;

use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

pub fn one<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i32, D::Error> {
    deserializer.deserialize_i32(WholeNumberVisitor)
}

pub fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i32>, D::Error> {
    Ok(Option::<WholeNumber>::deserialize(deserializer)?.map(|it| it.0))
}

pub fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<i32>, D::Error> {
    Ok(Vec::<WholeNumber>::deserialize(deserializer)?.into_iter().map(|it| it.0).collect())
}

#[derive(Deserialize)]
#[serde(transparent)]
struct WholeNumber(#[serde(deserialize_with = "one")] i32);

struct WholeNumberVisitor;

const IN_RANGE: &str = "a whole number up to 2147483647";

impl Visitor<'_> for WholeNumberVisitor {
    type Value = i32;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a whole number")
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<i32, E> {
        number.try_into().map_err(|_| E::invalid_value(Unexpected::Signed(number), &IN_RANGE))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<i32, E> {
        number.try_into().map_err(|_| E::invalid_value(Unexpected::Unsigned(number), &IN_RANGE))
    }
}
