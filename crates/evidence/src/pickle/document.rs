//! Plain data in three flat buffers, which are reused from file to file.
//!
//! A value that a pickle mentions twice is stored once. Each container knows how deep and how
//! large it would be if it were written out, so whoever walks a document does bounded work.

use super::{Error, MAX_BYTES, MAX_DEPTH, MAX_EXPANSION, MAX_VALUES};

/// A scalar, or the place of a string or a container in its [`Document`]. Each variant holds one
/// word or none, so that a value travels in two registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    None,
    False,
    True,
    Int(i64),
    /// Its bits.
    Float(u64),
    /// Its start in the high half, and its length in the low one.
    Text(u64),
    List(usize),
    Dict(usize),
}

#[derive(Clone, Copy, Default)]
struct Container {
    start: u32,
    len: u32,
    room: u32,
    depth: u32,
    /// It is inside another, and may no longer change. That rules out cycles.
    sealed: bool,
    /// Its values and the bytes of its strings, each as often as it is mentioned.
    weight: u64,
}

#[derive(Default)]
pub struct Document {
    text: String,
    containers: Vec<Container>,
    /// A dictionary's keys and values alternate.
    items: Vec<Value>,
    max_weight: u64,
}

impl Document {
    /// Empties it, to hold a file of this many bytes.
    pub fn reset(&mut self, bytes: usize) -> Result<(), Error> {
        self.text.clear();
        self.containers.clear();
        self.items.clear();
        self.max_weight = bytes as u64 * MAX_EXPANSION;
        if bytes > MAX_BYTES { Err(Error::Size) } else { Ok(()) }
    }

    pub fn add_text(&mut self, text: &str) -> Value {
        let start = self.text.len() as u64;
        self.text.push_str(text);
        Value::Text(start << 32 | text.len() as u64)
    }

    /// Makes an empty container; `kind` is [`Value::List`] or [`Value::Dict`].
    #[inline]
    pub fn add(&mut self, kind: fn(usize) -> Value) -> Result<Value, Error> {
        if self.containers.len() >= MAX_VALUES / 4 {
            return Err(Error::Values);
        }
        self.containers.push(Container { depth: 1, weight: 1, ..Container::default() });
        Ok(kind(self.containers.len() - 1))
    }

    #[inline(always)]
    pub fn extend(&mut self, target: Value, values: &[Value]) -> Result<(), Error> {
        let index = match target {
            Value::List(index) => index,
            Value::Dict(index) if values.len().is_multiple_of(2) => index,
            _ => return Err(Error::Malformed),
        };
        let (mut depth, mut weight) = (0, values.len() as u64);
        for value in values {
            match *value {
                Value::Text(place) => weight += u64::from(place as u32),
                Value::List(inner) | Value::Dict(inner) => {
                    let inner = &mut self.containers[inner];
                    inner.sealed = true;
                    depth = depth.max(inner.depth);
                    weight += inner.weight;
                }
                _ => {}
            }
        }
        let container = &mut self.containers[index];
        container.depth = container.depth.max(depth + 1);
        container.weight += weight;
        let (start, len) = (container.start as usize, container.len as usize);
        let grown = len + values.len();
        if container.sealed {
            return Err(Error::Cycle);
        } else if container.depth as usize > MAX_DEPTH {
            return Err(Error::Depth);
        } else if container.weight > self.max_weight {
            return Err(Error::Expansion);
        } else if self.items.len() + grown + len > MAX_VALUES {
            return Err(Error::Values);
        }
        container.len = grown as u32;
        if grown <= container.room as usize {
            self.items[start + len..start + grown].copy_from_slice(values);
            return Ok(());
        }
        // Most containers are filled at once. One that is not moves to the end, with room to grow.
        (container.start, container.room) = (self.items.len() as u32, (grown + len) as u32);
        if len > 0 {
            self.items.extend_from_within(start..start + len);
        }
        self.items.extend_from_slice(values);
        if len > 0 {
            self.items.resize(self.items.len() + len, Value::None);
        }
        Ok(())
    }

    pub fn node(&self, value: Value) -> Node<'_> {
        Node { document: self, value }
    }
}

/// A value to read. What is of another type than the one asked for reads as nothing.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    document: &'a Document,
    pub value: Value,
}

impl<'a> Node<'a> {
    #[inline]
    pub fn text(self) -> Option<&'a str> {
        let Value::Text(place) = self.value else { return None };
        let start = (place >> 32) as usize;
        self.document.text.get(start..start + place as u32 as usize)
    }

    /// A number that is not negative. PyTorch writes some of them as strings.
    #[inline]
    pub fn number(self) -> Option<u64> {
        match self.value {
            Value::Int(number) => number.try_into().ok(),
            _ => self.text()?.parse::<i64>().ok()?.try_into().ok(),
        }
    }

    pub fn float(self) -> Option<f64> {
        match self.value {
            Value::Float(bits) => Some(f64::from_bits(bits)),
            Value::Int(number) => Some(number as f64),
            _ => None,
        }
    }

    pub fn is_true(self) -> bool {
        matches!(self.value, Value::True | Value::Int(1))
    }

    /// The items of a list or a tuple.
    #[inline]
    pub fn items(self) -> impl DoubleEndedIterator<Item = Node<'a>> + ExactSizeIterator {
        let items = if let Value::List(index) = self.value { self.slice(index) } else { &[] };
        items.iter().map(move |value| self.document.node(*value))
    }

    /// The keys and values of a dictionary.
    #[inline]
    pub fn pairs(self) -> impl Iterator<Item = (Node<'a>, Node<'a>)> {
        let items = if let Value::Dict(index) = self.value { self.slice(index) } else { &[] };
        let node = move |value| self.document.node(value);
        items.chunks_exact(2).map(move |pair| (node(pair[0]), node(pair[1])))
    }

    /// The value of a key, or [`Value::None`].
    pub fn get(self, key: &str) -> Node<'a> {
        let found = self.pairs().find(|(name, _)| name.text() == Some(key));
        found.map_or(self.document.node(Value::None), |(_, value)| value)
    }

    #[inline]
    fn slice(self, index: usize) -> &'a [Value] {
        let container = &self.document.containers[index];
        &self.document.items[container.start as usize..][..container.len as usize]
    }
}
