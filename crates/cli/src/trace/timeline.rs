//! Pairs a page's events into stretches of time. Any event may be missing, so a stretch needs both its ends.

use std::collections::HashMap;
use std::ops::Range;

use tollfree_observe::trace::{Event, Kind};

/// What a stretch was spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doing {
    /// A fiber had its turn.
    Running,
    /// A fiber was ready, and waited for its turn.
    Queued,
    /// A fiber waited for the call with this site.
    Calling(u32),
    /// A fiber waited for something else: a timer, a lock or another fiber.
    Parked,
    /// The thread was in the kernel, to send a batch or to sleep.
    Asleep,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub thread: u32,
    /// The fiber's number on its thread, and its site once it has run. The thread's own stretches have neither.
    pub fiber: Option<(u32, u32)>,
    pub doing: Doing,
    pub time: Range<u64>,
}

#[derive(Clone, Copy)]
struct Open {
    site: u32,
    doing: Doing,
    since: u64,
    /// The call that it has made in this turn.
    call: Option<u32>,
}

/// Gives `each` every whole stretch, and those of fibers that were still open at `end`.
pub fn walk(events: &[Event], end: u64, mut each: impl FnMut(Stretch)) {
    let mut open: HashMap<(u32, Option<u32>), Open> = HashMap::new();
    let mut close = |(thread, fiber): (u32, Option<u32>), was: Open, until: u64| {
        let fiber = fiber.map(|fiber| (fiber, was.site));
        each(Stretch { thread, fiber, doing: was.doing, time: was.since..until.max(was.since) });
    };
    for event in events {
        let key = (event.thread, (!matches!(event.kind, Kind::Sleep | Kind::Wake)).then_some(event.subject));
        let was = open.get(&key).copied();
        let (follows, next) = match (event.kind, was.map(|was| was.doing)) {
            (Kind::Call, _) => {
                open.entry(key).and_modify(|running| running.call = Some(event.detail));
                continue;
            }
            (Kind::Promoted | Kind::Demoted | Kind::Doorbell | Kind::Batch, _) => continue,
            (Kind::Sleep, _) => (false, Some(Doing::Asleep)),
            (Kind::Wake, doing) => (doing.is_some(), None),
            (Kind::Ready, doing) => (matches!(doing, Some(Doing::Calling(_) | Doing::Parked)), Some(Doing::Queued)),
            (Kind::Run, doing) => (doing == Some(Doing::Queued), Some(Doing::Running)),
            (Kind::Yield, doing) => (doing == Some(Doing::Running), Some(Doing::Queued)),
            (Kind::End, doing) => (doing == Some(Doing::Running), None),
            (Kind::Park, doing) => (
                doing == Some(Doing::Running),
                Some(was.and_then(|was| was.call).map_or(Doing::Parked, Doing::Calling)),
            ),
        };
        let site = if matches!(event.kind, Kind::Ready | Kind::Sleep | Kind::Wake) { 0 } else { event.detail };
        let site = site.max(was.map_or(0, |was| was.site));
        if let Some(was) = was.filter(|_| follows) {
            close(key, Open { site, ..was }, event.time);
        }
        match next {
            Some(doing) => open.insert(key, Open { site, doing, since: event.time, call: None }),
            None => open.remove(&key),
        };
    }
    open.into_iter().for_each(|(key, was)| close(key, was, end));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stretches(events: &[(u64, Kind, u32)]) -> Vec<(Doing, Range<u64>)> {
        let events = events.iter().map(|&(time, kind, detail)| Event { time, thread: 1, kind, subject: 7, detail });
        let mut found = Vec::new();
        walk(&events.collect::<Vec<_>>(), 100, |stretch| found.push((stretch.doing, stretch.time)));
        found
    }

    #[test]
    fn a_fibers_time_is_split_without_gaps() {
        use Kind::*;
        let events =
            [(1, Ready, 0), (2, Run, 3), (3, Call, 9), (4, Park, 0), (8, Ready, 0), (9, Run, 3), (11, Park, 0)];
        let calling = Doing::Calling(9);
        let expected = [Doing::Queued, Doing::Running, calling, Doing::Queued, Doing::Running, Doing::Parked];
        let times = [1..2, 2..4, 4..8, 8..9, 9..11, 11..100];
        assert_eq!(stretches(&events), expected.into_iter().zip(times).collect::<Vec<_>>());
    }

    #[test]
    fn a_stretch_whose_end_was_lost_is_left_out() {
        use Kind::*;
        assert_eq!(stretches(&[(1, Run, 3), (50, Run, 3), (52, End, 0)]), [(Doing::Running, 50..52)]);
    }
}
