//! A client's state for waiting on one remote pool.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crate::remote_pool::RemotePool;
use crate::wait::{Spinner, Target, Wait};

/// A remote pool, with its wait mode and its part in the present wait.
pub struct PoolWait {
    pub pool: Rc<dyn RemotePool>,
    pub wait: Cell<Wait>,
    spinner: Cell<Spinner>,
    pub target: Cell<Target>,
    pub results: Cell<usize>,
}

impl PoolWait {
    pub fn new(pool: Rc<dyn RemotePool>, wait: Wait) -> Self {
        Self {
            pool,
            wait: Cell::new(wait),
            spinner: Cell::default(),
            target: Cell::new(Target::ANY),
            results: Cell::new(0),
        }
    }

    pub fn with_spinner<T>(&self, f: impl FnOnce(&mut Spinner) -> T) -> T {
        let mut spinner = self.spinner.get();
        let outcome = f(&mut spinner);
        self.spinner.set(spinner);
        outcome
    }

    /// How many more results would satisfy the pool's wait mode.
    pub fn missing(&self, waited: Duration) -> usize {
        self.target.get().need(waited).saturating_sub(self.results.get())
    }
}
