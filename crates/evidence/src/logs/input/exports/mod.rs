//! The exports of log stores: Loki, CloudWatch, Cloud Logging, the journal and Docker.
//!
//! ```text
//! file ─json, table, rows─▶ fields ─▶ Record ─lines─▶ [pod/NAME] TIME message
//! ```
//!
//! No reader knows a product. `fields` has the names that the products give to the same few things.

mod document;
mod fields;
mod json;
mod lines;
mod rows;
mod table;
mod time;

use std::io::Read;
use std::rc::Rc;

pub use self::document::Document;
pub use self::fields::JsonLine;
pub use self::lines::Lines;
use self::rows::RowFormat;
use self::table::Table;
use super::LogError;

/// The rest of a longer record is not read.
const MAX_RECORD: u64 = 4 << 20;

/// One entry of an export.
#[derive(Debug, Default)]
pub struct Record {
    /// Its line in the file, or its number in a document.
    place: u64,
    /// Whether the lines of its message are also lines of the file.
    spans_lines: bool,
    /// Its pod, stream or host.
    origin: Option<Rc<str>>,
    time: Option<jiff::Timestamp>,
    message: String,
}

impl Record {
    /// About how many bytes it takes to hold and sort it.
    fn size(&self) -> usize {
        2 * size_of::<Self>() + self.message.len() + self.origin.as_ref().map_or(0, |it| it.len())
    }
}

/// An export that can be read one record at a time.
pub enum Layout {
    Rows(RowFormat),
    Table(Table),
}

impl Layout {
    /// The layout of a file that begins so. A table of something else is an error.
    pub fn of(head: &str) -> Result<Option<Self>, LogError> {
        match RowFormat::of(head) {
            Some(format) => Ok(Some(Self::Rows(format))),
            None => Ok(Table::of(head)?.map(Self::Table)),
        }
    }

    pub fn records<'a>(
        self,
        input: &'a mut dyn Read,
    ) -> Box<dyn Iterator<Item = Result<Record, LogError>> + 'a> {
        match self {
            Self::Rows(format) => Box::new(format.records(input)),
            Self::Table(table) => Box::new(table.records(input)),
        }
    }
}
