//! Moves messages over a link, one step at a time.
//!
//! Every message opens with its operation's signature, so a rank that asked for something else finds
//! out before it has used any data.

use std::collections::BTreeSet;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::time::Duration;

use rankwarden_page::{Page, Token};
use rankwarden_protocol::{DataType, FaultKind, Op, Route, Signature, Stage};

use super::Link;
use crate::Error;
use crate::operation::Operation;
use crate::sync::{Deadline, POLL_INTERVAL};
use crate::watch::Tracker;

/// Three words, padded to a cache line: the kernel copies much faster if the data stays aligned.
type Header = [[u8; 8]; 8];
const HEADER: usize = size_of::<Header>();

/// The transfers of one collective, or of one group of sends and receives, over a link.
pub struct LinkOperation<'a> {
    pub link: &'a mut Link,
    /// The transfers stop when it fails.
    pub tracker: Option<&'a Tracker>,
    deadline: Option<Deadline>,
    step: u32,
}

/// The operation to which messages belong.
#[derive(Clone, Copy, Default)]
pub struct Label<'a> {
    header: Header,
    lane: u8,
    number: u64,
    page: Option<(&'a Page, Token)>,
}

pub struct Message<'a, 'b> {
    label: Label<'a>,
    route: Route,
    data: Data<'b>,
    /// What has arrived of the peer's header.
    theirs: Header,
    /// Bytes, the header included.
    moved: usize,
    held: Option<Deadline>,
    transfer: Option<Token>,
}

enum Data<'b> {
    Out(&'b [u8]),
    In(&'b mut [u8]),
}

impl<'a> LinkOperation<'a> {
    pub fn watched(link: &'a mut Link, tracker: &'a Tracker) -> Self {
        Self { link, tracker: Some(tracker), deadline: None, step: 0 }
    }

    /// For transfers that belong to no communicator, as in setting up a group.
    pub fn unwatched(link: &'a mut Link, tracker: Option<&'a Tracker>, deadline: Deadline) -> Self {
        Self { link, tracker, deadline: Some(deadline), step: 0 }
    }

    /// Moves all messages at once, in order on each route. If every rank sent first, full buffers would
    /// deadlock them.
    pub fn step(&mut self, messages: &mut [Message<'a, '_>]) -> Result<(), Error> {
        messages.iter_mut().for_each(|message| self.begin(message));
        loop {
            if self.tracker.is_some_and(Tracker::is_failing) {
                return Err(Error::Aborted);
            }
            let (mut busy, mut waiting, mut held) = (BTreeSet::new(), Vec::new(), None);
            for message in messages.iter_mut().filter(|message| !message.is_done()) {
                let route = message.route;
                if busy.contains(&(route.peer, route.sending)) {
                    continue;
                }
                match message.held.and_then(|until| until.left().ok()) {
                    Some(left) => held = Some(left.min(held.unwrap_or(left))),
                    None if self.advance(message)? => continue,
                    None => waiting.push(route),
                }
                busy.insert((route.peer, route.sending));
            }
            let Some((peer, _)) = busy.first() else { break };
            let left = self.deadline.map(Deadline::left).transpose();
            let left = left.map_err(|error| self.link.lost(*peer, error))?;
            self.link.wait(waiting.into_iter(), left.map(|left| left.min(POLL_INTERVAL)).or(held));
        }
        self.step += 1;
        Ok(())
    }

    fn begin(&self, message: &mut Message) {
        let (label, route) = (message.label, message.route);
        if let Some((page, op)) = label.page {
            message.transfer =
                page.begin_transfer(op, route, self.step, 0).map(|t| t.step(self.step));
        }
        if let Some(Tracker { runtime, .. }) =
            self.tracker.filter(|_| route.sending && label.number > 0)
        {
            let fired = runtime.injector.at_send(label.number, route.peer, self.step);
            message.held = runtime.announce(fired).map(|kind| match kind {
                FaultKind::Delay(time) => Deadline::after(time),
                _ => Deadline::after(Duration::MAX),
            });
        }
        let stage = if route.sending { Stage::Network } else { Stage::Peer };
        message.trace(|page, step| _ = page.enter_stage(step, stage));
    }

    /// Moves what the socket takes or has, and returns whether the message is through.
    fn advance(&mut self, message: &mut Message) -> Result<bool, Error> {
        let peer = message.route.peer;
        let Some(mut stream) = self.link.stream(message.route)? else { return Ok(false) };
        let (in_header, in_data) =
            (message.moved.min(HEADER), message.moved.saturating_sub(HEADER));
        let moved = match &mut message.data {
            Data::Out(data) => stream.write_vectored(&[
                IoSlice::new(&message.label.header.as_flattened()[in_header..]),
                IoSlice::new(&data[in_data..]),
            ]),
            Data::In(data) => stream.read_vectored(&mut [
                IoSliceMut::new(&mut message.theirs.as_flattened_mut()[in_header..]),
                IoSliceMut::new(&mut data[in_data..]),
            ]),
        };
        message.moved += match moved.as_ref().map_err(io::Error::kind) {
            Ok(0) => return Err(self.link.lost(peer, io::ErrorKind::UnexpectedEof.into())),
            Err(io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => return Ok(false),
            _ => moved.map_err(|error| self.link.lost(peer, error))?,
        };
        let (ours, theirs) = (message.label.header, message.theirs);
        if !message.route.sending && message.moved >= HEADER && theirs != ours {
            return Err(mismatch(self.link.group.global(peer), ours, theirs));
        }
        let bytes = message.moved.saturating_sub(HEADER) - in_data;
        message.trace(|page, step| page.add_bytes(step, bytes as u64));
        if message.is_done() {
            message.trace(Page::end_transfer);
        }
        Ok(message.is_done())
    }
}

impl<'a> Label<'a> {
    pub fn of(op: &Operation, number: u64, page: Option<(&'a Page, Token)>) -> Self {
        let is_p2p = op.kind.is_point_to_point();
        let Signature { op: kind, count, data_type, root } = op.signature();
        let (kind, root) = if is_p2p { (Op::Send, None) } else { (kind, root) };
        let reduction = op.reduction.map_or(0, |reduction| reduction as u8);
        let mut header = Header::default();
        header[..3].copy_from_slice(&[
            [kind as u8, data_type as u8, reduction, 0, 0, 0, 0, 0],
            count.to_le_bytes(),
            root.map_or(u64::MAX, u64::from).to_le_bytes(),
        ]);
        Self { header, lane: is_p2p.into(), number, page }
    }

    pub fn send<'b>(self, peer: usize, data: &'b [u8]) -> Message<'a, 'b> {
        self.message(peer, Data::Out(data))
    }

    pub fn receive<'b>(self, peer: usize, data: &'b mut [u8]) -> Message<'a, 'b> {
        self.message(peer, Data::In(data))
    }

    fn message<'b>(self, peer: usize, data: Data<'b>) -> Message<'a, 'b> {
        let sending = matches!(data, Data::Out(_));
        let route = Route { peer: peer as u32, channel: self.lane, sending };
        let theirs = Header::default();
        Message { label: self, route, data, theirs, moved: 0, held: None, transfer: None }
    }
}

impl Message<'_, '_> {
    fn is_done(&self) -> bool {
        let length = match &self.data {
            Data::Out(data) => data.len(),
            Data::In(data) => data.len(),
        };
        self.moved == HEADER + length
    }

    fn trace(&self, record: impl FnOnce(&Page, Token)) {
        if let Some(((page, _), step)) = self.label.page.zip(self.transfer) {
            record(page, step);
        }
    }
}

fn mismatch(peer: u32, ours: Header, theirs: Header) -> Error {
    let [mut ours, theirs] = [ours, theirs].map(|[kind, count, root, ..]| Signature {
        op: Op::from_code(kind[0]),
        data_type: DataType::from_code(kind[1]),
        count: u64::from_le_bytes(count),
        root: u64::from_le_bytes(root).try_into().ok(),
    });
    let theirs =
        if theirs == ours { "it with another reduction".into() } else { theirs.to_string() };
    if ours.op == Op::Send {
        ours.op = Op::Recv;
    }
    Error::Mismatch { peer, ours: ours.to_string(), theirs }
}
