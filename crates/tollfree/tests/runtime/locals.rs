//! Fiber-locals and fibers' names.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tollfree::{fiber_local, name, set_name, yield_now};

use crate::support::*;

/// Waits as it is dropped, and then counts that.
struct Farewell(Rc<Cell<usize>>);

impl Drop for Farewell {
    fn drop(&mut self) {
        pause();
        self.0.set(self.0.get() + 1);
    }
}

fiber_local! {
    static NUMBER: Cell<usize> = Cell::new(0);
    static FAREWELL: RefCell<Option<Farewell>> = RefCell::new(None);
}

#[test]
fn each_fiber_has_its_own_and_the_next_on_its_record_starts_afresh() {
    NUMBER.with(|number| number.set(99));
    On::Uring.run(|| {
        for _ in 0..2 {
            let fibers = spawn_many(5, |index| {
                move || {
                    assert_eq!((NUMBER.with(Cell::get), name()), (0, None));
                    set_name(&format!("worker {index}"));
                    NUMBER.with(|number| (number.set(index), yield_now()));
                    (NUMBER.with(Cell::get), name().unwrap())
                }
            });
            assert_eq!(join_all(fibers), Vec::from_iter((0..5).map(|index| (index, format!("worker {index}")))));
        }
    });
    assert_eq!(NUMBER.with(Cell::get), 99);
}

#[test]
fn values_are_dropped_before_a_join_or_a_scope_returns() {
    On::Uring.run(|| {
        let count = Rc::new(Cell::new(0));
        let keep = |count: Rc<_>| drop(FAREWELL.with(|own| own.replace(Some(Farewell(count)))));
        let own = count.clone();
        spawn(move || keep(own)).join().unwrap();
        assert_eq!(count.get(), 1);
        let work = || {
            keep(count.clone());
            Ok(())
        };
        tollfree::scope(|scope| scope.spawn(work)).unwrap();
        assert_eq!(count.get(), 2);
    });
}

#[test]
fn the_report_of_an_overflow_has_the_name() {
    fn descend(depth: usize) -> usize {
        if depth == 0 { 0 } else { std::hint::black_box(&[depth; 100])[7] + descend(depth - 1) }
    }
    let output = in_own_process(&[], || _ = On::Uring.run(|| (set_name("parser"), descend(usize::MAX))));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(errors.contains("fiber 0 'parser' of client 'tollfree-0'"), "{errors}");
}
