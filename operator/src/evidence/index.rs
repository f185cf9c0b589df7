//! A bundle's `incident.json`.

use std::io::{self, BufWriter, Write};

use object_store::{PutPayload, PutPayloadMut};
use rankwarden_protocol::{Incident, RankEvidence};
use serde::Serialize;

const VERSION: u32 = 1;

/// It is written straight from the reports, and in small blocks, which fit into memory that earlier
/// reports have left free.
pub struct BundleIndex {
    pub(super) json: PutPayload,
    pub(super) has_ranks: bool,
}

#[derive(Serialize)]
struct IndexJson<'a> {
    incident: &'a Incident,
    version: u32,
    ranks: &'a [&'a RankEvidence],
}

struct Blocks(PutPayloadMut);

impl BundleIndex {
    pub fn new(incident: &Incident, ranks: &[&RankEvidence]) -> Self {
        let (shape, mut blocks) =
            (IndexJson { incident, version: VERSION, ranks }, Blocks(PutPayloadMut::new()));
        serde_json::to_writer(BufWriter::new(&mut blocks), &shape).expect("evidence is JSON");
        Self { json: blocks.0.freeze(), has_ranks: !ranks.is_empty() }
    }
}

impl Write for Blocks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_index_of_many_blocks_reads_back_whole() {
        let ranks =
            Vec::from_iter((0..1000).map(|rank| RankEvidence { rank, ..Default::default() }));
        let incident = Incident::default();
        let blocks = BundleIndex::new(&incident, &Vec::from_iter(&ranks)).json;
        assert!(blocks.iter().count() > 1);
        let read: Value = serde_json::from_slice(&blocks.as_ref().concat()).unwrap();
        assert_eq!(read, json!({"incident": incident, "version": 1, "ranks": ranks}));
    }
}
