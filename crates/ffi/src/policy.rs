//! Scheduling policies written in C, and fibers' settings. A policy is one function that is told of events, so no
//! table of functions has to be public, and a later release can add events.

use std::ffi::c_int;
use std::io;
use std::time::{Duration, Instant};

use libc::EINVAL;
use tollfree::{Policy, Schedule, Setting};
use tollfree_fiber::clock::{to_instant, to_nanos};

use crate::arguments::Opaque;
use crate::failure::refuse;
use crate::outcome::status;

export!(tollfree_setting);

pub type Callback = extern "C-unwind" fn(usize, c_int, usize, i64, Opaque) -> i64;

// As in the header.
const PRIORITY: c_int = 1;
const DEADLINE: c_int = 2;
const SHARE: c_int = 3;
const CUSTOM: c_int = 4;
const SPAWNED: c_int = 16;
const READY: c_int = 17;
const PICK: c_int = 18;
const STOPPED: c_int = 19;
const ENDED: c_int = 20;
const WAKE_AT: c_int = 21;
const WOKEN: c_int = 22;
const BATCH: c_int = 23;

fn instant(nanoseconds: i64) -> Option<Instant> {
    to_instant(nanoseconds.try_into().ok()?)
}

fn moment(at: Instant) -> i64 {
    to_nanos(Some(at)).try_into().unwrap_or(i64::MAX)
}

fn nanoseconds(time: Duration) -> i64 {
    time.as_nanos().try_into().unwrap_or(i64::MAX)
}

extern "C" fn tollfree_setting(kind: c_int, value: i64) -> c_int {
    status(|| {
        let (setting, range) = match kind {
            PRIORITY => (value.try_into().ok().map(Setting::Priority), "a priority fits 32 bits"),
            DEADLINE => ((value >= -1).then(|| Setting::Deadline(instant(value))), "a deadline is a time, or -1"),
            SHARE => (value.try_into().ok().map(Setting::Share), "a share cannot be negative"),
            CUSTOM => (Some(Setting::Custom(value)), ""),
            _ => return refuse(EINVAL, format!("kind is {kind}, which is not a kind of setting")),
        };
        match setting {
            Some(setting) => Ok(setting.apply()?),
            None => refuse(EINVAL, format!("value is {value}, but {range}")),
        }
    })
}

pub fn schedule(callback: Callback, arg: Opaque) -> Schedule {
    Schedule::custom(move |client| Foreign { callback, client, arg })
}

struct Foreign {
    callback: Callback,
    client: usize,
    arg: Opaque,
}

impl Foreign {
    fn tell(&self, event: c_int, fiber: usize, value: i64) -> i64 {
        (self.callback)(self.client, event, fiber, value, self.arg)
    }
}

impl Policy for Foreign {
    fn spawned(&mut self, fiber: usize, parent: Option<usize>) {
        self.tell(SPAWNED, fiber, parent.map_or(-1, |parent| parent as i64));
    }

    fn ready(&mut self, fiber: usize) {
        self.tell(READY, fiber, 0);
    }

    fn pick(&mut self) -> Option<usize> {
        self.tell(PICK, 0, 0).try_into().ok()
    }

    fn stopped(&mut self, fiber: usize, ran: Duration, ended: bool) {
        self.tell(if ended { ENDED } else { STOPPED }, fiber, nanoseconds(ran));
    }

    fn set(&mut self, fiber: usize, setting: Setting) -> io::Result<()> {
        let (kind, value) = match setting {
            Setting::Priority(level) => (PRIORITY, level.into()),
            Setting::Deadline(at) => (DEADLINE, at.map_or(-1, moment)),
            Setting::Share(set) => (SHARE, set as i64),
            Setting::Custom(value) => (CUSTOM, value),
            _ => return Ok(()),
        };
        match self.tell(kind, fiber, value) {
            ..=0 => Ok(()),
            errno => {
                let errno = if errno < 4096 { errno as c_int } else { EINVAL };
                refuse(errno, format!("the policy has refused the value {value}")).map_err(io::Error::other)
            }
        }
    }

    fn wake_at(&mut self) -> Option<Instant> {
        instant(self.tell(WAKE_AT, 0, 0))
    }

    fn woken(&mut self, now: Instant) {
        self.tell(WOKEN, 0, moment(now));
    }

    fn sends_batch(&mut self, calls: usize) -> bool {
        self.tell(BATCH, 0, calls as i64) > 0
    }
}
