//! One node of the tree through which [cancellation](crate::cancel) travels.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::rc::Rc;

use crate::id::FiberId;

/// One open scope.
pub struct CancelScope {
    pub owner: FiberId,
    pub outer: Option<Rc<CancelScope>>,
    /// Whether the owner is cancelled once it leaves this scope.
    pub cancelled_outside: Cell<bool>,
    pub fibers: RefCell<BTreeSet<FiberId>>,
    /// The scope's fibers are cancelled, and so will later ones be.
    pub stopped: Cell<bool>,
    /// The owner is waiting for the fibers to end.
    pub closing: Cell<bool>,
    pub is_shield: bool,
    /// On another copy's fiber, that copy's scope. It does all the work, and the rest of this is unused.
    pub hosted: Option<*const c_void>,
}

/// A scope and those around it, from the innermost out.
pub fn outwards(first: Option<&CancelScope>) -> impl Iterator<Item = &CancelScope> {
    std::iter::successors(first, |scope| scope.outer.as_deref())
}
