//! Timing operations that take a few nanoseconds.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Times a loop, after a warm-up, while reading the clock too rarely to slow it.
pub struct Stopwatch {
    time: Duration,
    start: Instant,
    /// The operations done when the warm-up ended.
    warm: Option<u64>,
    next_look: u64,
}

impl Stopwatch {
    const STRIDE: u64 = 512;

    pub fn new(time: Duration) -> Self {
        Self { time, start: Instant::now(), warm: None, next_look: 0 }
    }

    /// Takes the number of operations so far. Once the time is up, returns the nanoseconds that each took.
    #[inline(always)]
    pub fn finished(&mut self, done: u64) -> Option<f64> {
        if done < self.next_look { None } else { self.look(done) }
    }

    #[cold]
    fn look(&mut self, done: u64) -> Option<f64> {
        self.next_look = done + Self::STRIDE;
        let elapsed = self.start.elapsed();
        match self.warm {
            None if elapsed >= self.time / 4 => (self.start, self.warm) = (Instant::now(), Some(done)),
            Some(warm) if elapsed >= self.time => return Some(elapsed.as_nanos() as f64 / (done - warm) as f64),
            _ => {}
        }
        None
    }

    /// Repeats `step`, which does `each` operations.
    pub fn repeat(time: Duration, each: usize, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
        let (mut watch, mut done) = (Self::new(time), 0);
        loop {
            step()?;
            done += each as u64;
            if let Some(nanoseconds) = watch.finished(done) {
                return Ok(nanoseconds);
            }
        }
    }
}

/// What several fibers or tasks that repeat one operation share.
pub struct Race {
    done: Cell<u64>,
    next_look: Cell<u64>,
    watch: RefCell<Stopwatch>,
    pub result: Cell<Option<f64>>,
}

impl Race {
    pub fn new(time: Duration) -> Rc<Self> {
        Self { done: 0.into(), next_look: 0.into(), watch: Stopwatch::new(time).into(), result: None.into() }.into()
    }

    /// Counts an operation, and says whether to do another.
    #[inline(always)]
    pub fn goes_on(&self) -> bool {
        self.done.set(self.done.get() + 1);
        self.done.get() < self.next_look.get() || self.look()
    }

    #[cold]
    fn look(&self) -> bool {
        if self.result.get().is_none() {
            let mut watch = self.watch.borrow_mut();
            self.result.set(watch.look(self.done.get()));
            self.next_look.set(self.result.get().map_or(watch.next_look, |_| 0));
        }
        self.result.get().is_none()
    }

    /// Nanoseconds for each yield among `count` fibers.
    pub fn of_yields(time: Duration, count: usize) -> Result<f64> {
        Self::of_fibers(time, count, || {
            tollfree::yield_now();
            Ok(())
        })
    }

    /// Has `count` fibers repeat `step`, and returns the nanoseconds that each step took.
    pub fn of_fibers(time: Duration, count: usize, step: impl Fn() -> io::Result<()> + Copy + 'static) -> Result<f64> {
        let race = Self::new(time);
        let run = |race: Rc<Self>| {
            tollfree::spawn(move || {
                while race.goes_on() {
                    step()?;
                }
                io::Result::Ok(())
            })
        };
        for fiber in (0..count).map(|_| run(race.clone())).collect::<Result<Vec<_>, _>>()? {
            fiber.join().ok().context("a fiber panicked")??;
        }
        race.result.get().context("nobody ran")
    }
}
