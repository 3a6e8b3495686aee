//! Noticing a death without sleeping.
//!
//! A side that never has to wait would never hear its socket hang up. So now and then it sees whether the peer has
//! moved, and asks the kernel only if it has not.

use crate::link::Link;
use tollfree_sys::clock::{self, MILLI, Nanos};

const INTERVAL: Nanos = 10 * MILLI;

/// When to check a peer next, and how far it had got at the last check.
#[derive(Clone, Copy, Debug, Default)]
pub struct HangUpCheck {
    next: Nanos,
    progress: u32,
}

impl HangUpCheck {
    /// Records a hang-up on `link`, if the peer has stood still since the last look and that was a while ago.
    #[inline]
    pub fn run(&mut self, link: &Link) {
        let now = clock::coarse_now();
        if now >= self.next {
            let progress = link.progress();
            if progress == self.progress {
                link.probe();
            }
            *self = Self { next: now + INTERVAL, progress };
        }
    }
}
