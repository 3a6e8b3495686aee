//! Decides whether a scheduler's thread has to be woken: only if it has announced a sleep, and then only once.

#[cfg(test)]
use loom::sync::atomic::{AtomicU8, Ordering};
#[cfg(not(test))]
use std::sync::atomic::{AtomicU8, Ordering};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const NOTIFIED: u8 = 2;

#[derive(Default)]
pub struct Parker(AtomicU8);

impl Parker {
    /// Leaves a notice, and says whether the caller must wake the thread.
    pub fn notify(&self) -> bool {
        // Release: pairs with the Acquire in `take_notice`, which then sees what the notice is about.
        self.0.swap(NOTIFIED, Ordering::Release) == ASLEEP
    }

    /// Announces a sleep, unless a notice is waiting.
    #[inline]
    pub fn try_sleep(&self) -> bool {
        // Relaxed: this and `notify` modify the same word, so whichever comes second sees the first.
        self.0.compare_exchange(AWAKE, ASLEEP, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }

    /// Ends any sleep, and says whether there was a notice.
    #[inline]
    pub fn take_notice(&self) -> bool {
        // Relaxed: a notice missed here stops the next `try_sleep`. Acquire: pairs with the Release in `notify`.
        self.0.load(Ordering::Relaxed) != AWAKE && self.0.swap(AWAKE, Ordering::Acquire) == NOTIFIED
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    #[test]
    fn a_sleeper_is_woken_or_sees_the_notice_and_its_cause() {
        loom::model(|| {
            let shared = Arc::new((Parker::default(), AtomicU8::new(0)));
            let notifier = thread::spawn({
                let shared = shared.clone();
                move || {
                    shared.1.store(1, Ordering::Relaxed);
                    shared.0.notify()
                }
            });
            let (parker, cause) = &*shared;
            let seen = parker.take_notice();
            assert!(!seen || cause.load(Ordering::Relaxed) == 1);
            let slept = !seen && parker.try_sleep();
            assert_eq!(notifier.join().unwrap(), slept);
            assert_eq!(parker.take_notice(), !seen);
        });
    }
}
