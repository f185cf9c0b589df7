//! A program's start-up line, which gives the world size, and most often its rank and host.

use super::Format;
use crate::logs::event::{EventKind, Parsed};
use crate::logs::line::Line;
use crate::logs::pattern::{capture, count, regex, short_host};

pub const FORMAT: Format = Format {
    triggers: &["world_size", "world size", "MEMBER: ", "init (rank "],
    parser: || Box::new(parse),
};

fn parse(&Line { text, ref who, .. }: &Line) -> Option<Parsed> {
    let world = regex!(
        r#"(?i)(?:^|[^\w-])world[_ ]size["']?[ .:=]+(\d+)|MEMBER: \d+/(\d+)|(?:^|\s)rank \d+ of (\d+)"#
    );
    let world = count(world, text).filter(|world| *world > 0)?;
    if regex!(r"(?i)(?:local|group|parallel|node|tp|dp|pp) world[_ ]size").is_match(text) {
        return None;
    }
    let local = regex!(r#"(?i)local[-_ ]rank["']?[ :=]+(\d{1,3})\b"#);
    let rest = regex!(r"(?i)(?:local|node|group)[-_ ]rank").replace_all(text, "");
    let rank = regex!(r#"(?i)(?:\b|global_)rank["']?[ :=]+(\d+)"#);
    let host = regex!(
        r"\b(?:(?:host|hostname|node)[=:] ?|on (?:host |node )?)([A-Za-z][\w.-]*[\d-][\w.-]*)"
    );
    let mut who = who.clone();
    who.rank = who.rank.or(count(rank, &rest)).filter(|rank| *rank < world);
    who.local = count(local, text).or(who.local);
    who.host = capture(host, text).filter(|it| !it.starts_with("rank")).map(short_host);
    Some(Parsed::Statement(who, EventKind::WorldSize { world }))
}
