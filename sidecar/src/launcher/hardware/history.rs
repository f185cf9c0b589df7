//! When things happened, in little room: broken hardware repeats itself. Pure.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use rankwarden_protocol::Age;

/// The latest events that are kept of each source. A noisy one cannot displace those of another.
const MAX_EVENTS: usize = 16;

/// An event with its repeats.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    first: Instant,
    latest: Instant,
    pub times: u32,
}

impl Event {
    pub fn age(&self, now: Instant) -> Age {
        Age { first: now.duration_since(self.first), latest: now.duration_since(self.latest) }
    }
}

#[derive(Clone, Default)]
pub struct History<Source>(BTreeMap<Source, VecDeque<Event>>);

impl<Source: Ord> History<Source> {
    pub fn record(&mut self, source: Source, at: Instant, times: u32) {
        let events = self.0.entry(source).or_default();
        if let Some(last) = events.back_mut()
            && at.duration_since(last.latest) <= Age::MAX_GAP
        {
            (last.latest, last.times) = (at, last.times.saturating_add(times));
            return;
        }
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(Event { first: at, latest: at, times });
    }

    pub fn events(&self) -> impl Iterator<Item = (&Source, &Event)> {
        self.0.iter().flat_map(|(source, events)| events.iter().map(move |event| (source, event)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn close_repeats_are_one_event_and_a_noisy_source_displaces_no_other() {
        let start = Instant::now();
        let minute = |number: u64| start + Duration::from_secs(60 * number);
        let mut history = History::default();
        for at in [0, 4, 8, 20] {
            history.record("rare", minute(at), 1);
        }
        for at in 0..100 {
            history.record("noisy", minute(at * 10), 1);
        }
        let of = |wanted| {
            let own = history.events().filter(|(source, _)| **source == wanted);
            let describe = |(_, event): (_, &Event)| {
                let Age { first, latest } = event.age(minute(1000));
                (first.as_secs() / 60, latest.as_secs() / 60, event.times)
            };
            own.map(describe).collect::<Vec<_>>()
        };
        assert_eq!(of("rare"), [(1000, 992, 3), (980, 980, 1)]);
        assert_eq!((of("noisy").len(), of("noisy").pop()), (MAX_EVENTS, Some((10, 10, 1))));
    }
}
