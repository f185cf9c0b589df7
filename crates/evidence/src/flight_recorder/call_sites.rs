//! The lines of a program that have issued the collectives in its ring.

use rankwarden_protocol::{CallSite, Frame};

use super::parse;
use crate::pickle::{self, Document};

const MAX_SITES: usize = 256;

/// Reads a dump with stacks, which only a pickle has. Gives each site once, the latest first.
pub fn call_sites(bytes: &[u8]) -> Vec<CallSite> {
    let mut document = Document::default();
    let Ok(root) = pickle::read(bytes, &mut document) else { return Vec::new() };
    let Ok(dump) = parse::dump(root) else { return Vec::new() };
    let mut sites = Vec::new();
    for (entry, node) in dump.entries.iter().zip(root.get("entries").items()).rev() {
        let mut frames = node.get("frames").items().map(parse::frame);
        let is_own = |frame: &Frame| frame.file.ends_with(".py") && !frame.is_library();
        let Some(frame) = frames.find(is_own).filter(|_| !entry.is_p2p) else { continue };
        let site = CallSite { signature: entry.signature(), frame };
        if sites.len() < MAX_SITES && !sites.contains(&site) {
            sites.push(site);
        }
    }
    sites
}
