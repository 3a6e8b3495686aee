//! What a program has attached to one fiber or thread.

use std::any::Any;
use std::rc::Rc;

/// A name, and the values of the [fiber-locals](crate::local).
#[derive(Default)]
pub struct Locals {
    pub name: Option<String>,
    /// Each under the address of its key, the oldest first. A value is shared so that its user may wait.
    pub values: Vec<(usize, Rc<dyn Any>)>,
}
