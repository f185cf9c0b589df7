//! The wait-for graph, folded into a few classes of ranks and laid out in columns: the ranks that
//! wait for nobody stand on the right, and each column waits for the next.

use std::collections::{BTreeMap, BTreeSet};

use rankwarden_protocol::{Rank, Wait};

use crate::Answer;
use crate::facts::Blame;
use crate::text::{self, clean};
use crate::waits::{self, Part};

/// With more classes than this, ranks are folded more coarsely.
const MAX_CLASSES: usize = 9;
/// Ranks that are further from the root share the last column.
const MAX_DEPTH: usize = 3;

pub const BOX_WIDTH: i32 = 236;
pub const BOX_HEIGHT: i32 = 78;
/// Characters that fit into a box.
const BOX_TEXT: usize = 31;
const GAP_X: i32 = 52;
const GAP_Y: i32 = 24;
const MARGIN: i32 = 4;

pub struct Graph {
    pub width: i32,
    pub height: i32,
    pub nodes: Vec<GraphNode>,
    /// SVG paths, from the waiter to the awaited.
    pub arrows: Vec<String>,
}

pub struct GraphNode {
    pub x: i32,
    pub y: i32,
    pub blame: Blame,
    size: usize,
    /// Its ranks, and two lines on what they do.
    lines: [String; 3],
}

impl GraphNode {
    pub fn line(&self, at: usize) -> String {
        // The first line is bold, and so wider. Half a list of ranks would mislead.
        match at {
            0 if self.lines[0].len() > BOX_TEXT - 3 => text::count(self.size, "rank"),
            _ => clean(&self.lines[at], BOX_TEXT),
        }
    }

    pub fn title(&self) -> String {
        self.lines.join("\n")
    }
}

struct Class {
    depth: usize,
    blame: Blame,
    ranks: Vec<Rank>,
}

impl Graph {
    pub fn of(answer: &Answer, parts: &BTreeMap<Rank, Part>) -> Option<Self> {
        let classes = classes(answer, parts);
        let links = links(answer.waits, &classes);
        let deepest = classes.iter().map(|class| class.depth).max()?;
        let height_of = |depth| classes.iter().filter(|class| class.depth == depth).count() as i32;
        let tallest = (0..=deepest).map(height_of).max()?;
        // Arrows that skip a column, or lead back, run in lanes above the boxes.
        let steps =
            |(from, to): &(usize, usize)| classes[*from].depth as i32 - classes[*to].depth as i32;
        let lanes = links.iter().filter(|link| !matches!(steps(link), 0 | 1)).count().min(6) as i32;
        let top = MARGIN + if lanes > 0 { 8 + 10 * lanes } else { 0 };
        let straight = links.iter().all(|link| link.0 == link.1 || steps(link) == 1);
        let side = if straight { MARGIN } else { GAP_X / 2 + MARGIN };

        let nodes = classes.iter().enumerate().map(|(at, class)| {
            let row =
                classes[..at].iter().filter(|other| other.depth == class.depth).count() as i32;
            GraphNode {
                x: side + (deepest - class.depth) as i32 * (BOX_WIDTH + GAP_X),
                y: top + (2 * row + tallest - height_of(class.depth)) * (BOX_HEIGHT + GAP_Y) / 2,
                blame: class.blame,
                size: class.ranks.len(),
                lines: describe(answer.waits, parts, class),
            }
        });
        let nodes: Vec<_> = nodes.collect();
        let mut detours = 0;
        let arrows = links.iter().filter(|(from, to)| from != to).map(|link| {
            let (from, to) = (&nodes[link.0], &nodes[link.1]);
            let (x1, y1, y2) = (from.x + BOX_WIDTH, from.y + BOX_HEIGHT / 2, to.y + BOX_HEIGHT / 2);
            let (x2, bend) = (to.x - 2, GAP_X / 2);
            match steps(link) {
                1 => format!("M{x1} {y1}C{} {y1} {} {y2} {x2} {y2}", x1 + bend, x2 - bend),
                0 => format!("M{x1} {}h{}V{}H{}", y1 + 16, bend - 6, y2 - 16, x1 + 2),
                _ => {
                    let lane = MARGIN + 10 * (detours % lanes);
                    detours += 1;
                    format!("M{x1} {}h12V{lane}H{}V{}H{x2}", y1 - 24, x2 - 18, y2 - 24)
                }
            }
        });
        Some(Self {
            width: 2 * side + (deepest as i32 + 1) * (BOX_WIDTH + GAP_X) - GAP_X,
            height: top + tallest * (BOX_HEIGHT + GAP_Y) - GAP_Y + MARGIN,
            arrows: arrows.collect(),
            nodes,
        })
    }
}

/// The finest of three foldings that fits: by the very waits that ranks are in, by the kinds of
/// those, or by depth and blame alone.
fn classes(answer: &Answer, parts: &BTreeMap<Rank, Part>) -> Vec<Class> {
    let kind = |wait: &Wait| (wait.op, text::without_numbers(&wait.group));
    let mut firsts = BTreeMap::new();
    let kinds = answer.waits.iter().enumerate().map(|(at, w)| *firsts.entry(kind(w)).or_insert(at));
    let kinds: Vec<_> = kinds.collect();
    let fold = |likeness: &dyn Fn(&Part) -> BTreeSet<usize>| {
        let mut classes: BTreeMap<_, Vec<Rank>> = BTreeMap::new();
        for (rank, part) in parts {
            let key = (part.depth.min(MAX_DEPTH), answer.blame(*rank), likeness(part));
            classes.entry(key).or_default().push(*rank);
        }
        let classes = classes.into_iter();
        classes.map(|((depth, blame, _), ranks)| Class { depth, blame, ranks }).collect::<Vec<_>>()
    };
    let fits = |classes: &Vec<Class>| classes.len() <= MAX_CLASSES;
    Some(fold(&|part| part.waits_in.iter().copied().collect()))
        .filter(|classes| fits(classes) && answer.waits.len() <= MAX_CLASSES)
        .or_else(|| Some(fold(&|part| part.waits_in.iter().map(|at| kinds[*at]).collect())))
        .filter(fits)
        .unwrap_or_else(|| fold(&|_| BTreeSet::new()))
}

/// The pairs of classes of which the first has a rank that waits for one of the second.
fn links(waits: &[Wait], classes: &[Class]) -> BTreeSet<(usize, usize)> {
    let members = classes.iter().enumerate();
    let class_of: BTreeMap<_, _> =
        members.flat_map(|(at, class)| class.ranks.iter().map(move |rank| (*rank, at))).collect();
    let among = |ranks: &[Rank]| ranks.iter().map(|rank| class_of[rank]).collect::<BTreeSet<_>>();
    let mut links = BTreeSet::new();
    for wait in waits {
        let awaited = among(&wait.awaited);
        for from in among(&wait.waiters) {
            links.extend(awaited.iter().map(|to| (from, *to)));
        }
    }
    links
}

fn describe(all: &[Wait], parts: &BTreeMap<Rank, Part>, class: &Class) -> [String; 3] {
    let within: BTreeSet<_> = class.ranks.iter().flat_map(|rank| &parts[rank].waits_in).collect();
    let within: Vec<_> = within.into_iter().map(|at| &all[*at]).collect();
    let ranks = text::ranks(&class.ranks);
    if within.is_empty() {
        return [ranks, "waiting for nobody".into(), class.blame.word().into()];
    }
    [ranks, format!("in {}", waits::operations(&within)), format!("of {}", waits::groups(&within))]
}
