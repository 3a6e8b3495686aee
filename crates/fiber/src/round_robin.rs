//! The queue of ready fibers, which is also the default order.

#![allow(unsafe_code)] // A queue without checks: they were a third of the cost of a turn.

use std::cell::{Cell, UnsafeCell};
use std::{hint, ptr};

use crate::fiber::Fiber;

/// Fibers run in the order in which they became ready.
pub struct RoundRobin {
    /// A circular buffer whose length is a power of two. An entry is null, or a record that outlives this queue's use.
    slots: UnsafeCell<Box<[Cell<*const Fiber>]>>,
    picked: Cell<usize>,
    added: Cell<usize>,
}

impl RoundRobin {
    pub fn new() -> Self {
        Self { slots: UnsafeCell::new([Cell::new(ptr::null())].into()), picked: Cell::new(0), added: Cell::new(0) }
    }

    /// Grows the queue to hold this many fibers.
    pub fn make_room(&self, fibers: usize) {
        // SAFETY: no method keeps a reference to the slots, or calls out while it has one.
        let slots = unsafe { &mut *self.slots.get() };
        if fibers > slots.len() {
            // Each position then holds the same entry under the longer mask.
            *slots = slots.iter().cycle().take(fibers.next_power_of_two()).cloned().collect();
        }
    }

    #[inline(always)]
    fn slot(&self, position: usize) -> *mut *const Fiber {
        // SAFETY: as in `make_room`, and the mask keeps the index in range.
        unsafe {
            let slots = &*self.slots.get();
            slots.get_unchecked(position & (slots.len() - 1)).as_ptr()
        }
    }

    /// Adds a fiber at the back.
    ///
    /// # Safety
    ///
    /// The record must stay in place for as long as the queue is used. The fiber must be ready, and be neither running
    /// nor waiting for a turn already, here or under a policy. The queue must have room for it.
    #[inline(always)]
    pub unsafe fn push(&self, fiber: &Fiber) {
        let slot = self.slot(self.added.replace(self.added.get().wrapping_add(1)));
        // SAFETY: the slot is a cell, and has not moved since.
        unsafe { *slot = fiber };
    }

    /// Takes the first fiber, which is ready and not running. The caller owes it one turn.
    #[inline(always)]
    pub fn pick(&self) -> Option<&Fiber> {
        if self.count() == 0 {
            return None;
        }
        let slot = self.slot(self.picked.replace(self.picked.get().wrapping_add(1)));
        // SAFETY: the slot has not moved since, and `push` filled it with a record that is still in place.
        unsafe {
            // Without the hint, each turn would test the record's address to tell it from `None`.
            hint::assert_unchecked(!(*slot).is_null());
            Some(&**slot)
        }
    }

    /// A guess at the fiber that will be picked after `skip` others. It may be any fiber, or none.
    #[inline(always)]
    pub fn upcoming(&self, skip: usize) -> Option<&Fiber> {
        // SAFETY: a slot is null, or was filled by `push`.
        unsafe { (*self.slot(self.picked.get().wrapping_add(skip))).as_ref() }
    }

    /// How many have ever been picked. It may wrap.
    #[inline(always)]
    pub fn picked(&self) -> usize {
        self.picked.get()
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.added.get().wrapping_sub(self.picked.get())
    }
}
