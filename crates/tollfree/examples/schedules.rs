//! Three fibers each write their letter twice, under built-in schedules and under a policy of this program's.

#![allow(unsafe_code)] // `Group::run`.

use std::cell::RefCell;
use std::io::{Error, Result};
use std::time::{Duration, Instant};

use tollfree::{Group, Policy, Schedule, Setting, scope, yield_now};

/// Runs the fiber that became ready last. Whatever it leaves undecided, the client decides.
struct NewestFirst(Vec<usize>);

impl Policy for NewestFirst {
    fn ready(&mut self, fiber: usize) {
        self.0.push(fiber);
    }

    fn pick(&mut self) -> Option<usize> {
        self.0.pop()
    }
}

fn write_letters() -> Result<String> {
    let (written, now) = (&RefCell::new(String::new()), Instant::now());
    scope(|scope| {
        for (letter, priority, due) in [('a', 1, 20), ('b', 3, 30), ('c', 2, 10)] {
            // A new fiber starts with its parent's setting, and each schedule ignores the other kinds.
            Setting::Priority(priority).apply()?;
            Setting::Deadline(Some(now + Duration::from_millis(due))).apply()?;
            scope.spawn(move || {
                written.borrow_mut().push(letter);
                yield_now();
                written.borrow_mut().push(letter);
                Ok(())
            })?;
        }
        Ok(())
    })?;
    Ok(written.take())
}

fn main() -> Result<()> {
    for (name, schedule, expected) in [
        ("round robin", Schedule::round_robin(), "abcabc"),
        ("priority", Schedule::priority(), "bbccaa"),
        ("earliest deadline", Schedule::earliest_deadline(), "ccaabb"),
        ("newest first", Schedule::custom(|_client| NewestFirst(Vec::new())), "ccbbaa"),
    ] {
        // SAFETY: no fiber waits while a thread-local refers to its stack.
        let written = unsafe { Group::new().schedule(schedule).run(|_| write_letters()) }?.remove(0)?;
        println!("{name}: {written}");
        if written != expected {
            return Err(Error::other(format!("it should have been {expected}")));
        }
    }
    Ok(())
}
