//! Many fibers, and stacks that cannot be.

#![allow(unsafe_code)] // It runs groups.

use std::io::Result;
use std::rc::Rc;

use tollfree::sync::Flag;
use tollfree::{Group, spawn};

use crate::assert_refused;
use crate::child::{capped, tenfold};

#[test]
#[ignore = "takes 8 GB"]
fn a_million_fibers_wait_at_once() {
    tenfold(100_000, |count| wait_at_once(count as u64));
}

fn wait_at_once(count: u64) {
    let main = |_| {
        let flag = Rc::new(Flag::new());
        let waiter = |number| {
            let flag = flag.clone();
            spawn(move || number + flag.wait().unwrap())
        };
        let fibers = (0..count).map(waiter).collect::<Result<Vec<_>>>();
        tollfree::yield_now();
        flag.set(1).unwrap();
        fibers.map(|fibers| fibers.into_iter().map(|fiber| fiber.join().unwrap()).sum::<u64>())
    };
    // SAFETY: no fiber uses a thread-local or a re-entrant lock.
    match unsafe { Group::new().run(main) }.unwrap().remove(0) {
        Ok(sum) => assert_eq!(sum, count * (count + 1) / 2),
        // Before Linux 6.13.
        refusal => assert_refused(refusal, "vm.max_map_count"),
    }
}

#[test]
fn stacks_that_do_not_fit_are_refused() {
    capped(|| {
        for size in [1 << 47, usize::MAX / 2, usize::MAX] {
            // SAFETY: the fiber does nothing.
            assert_refused(unsafe { Group::new().stack_size(size).run(|_| ()) }, "stack");
        }
    });
}
