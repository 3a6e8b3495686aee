//! Fiber-locals and fibers' names. A plain thread has its own.

#![allow(unsafe_code)] // On another copy's fiber, they are kept behind a raw pointer.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::{fmt, mem, ptr};

use crate::host::host;
use crate::locals::Locals;
use crate::running::{on_fiber, with_running};

type Store = RefCell<Option<Box<Locals>>>;

thread_local! {
    static THREAD_LOCALS: Store = const { RefCell::new(None) };
}

/// Declares statics of which each fiber has its own value, as [`thread_local!`] does for threads.
///
/// A value is made at its first use, and dropped on its fiber before that can be joined. Off a fiber, the thread has one.
///
/// ```
/// # use tollfree_fiber as tollfree;
/// use std::cell::Cell;
///
/// tollfree::fiber_local!(static REQUEST: Cell<u64> = Cell::new(0));
///
/// REQUEST.with(|request| request.set(7));
/// assert_eq!(REQUEST.with(Cell::get), 7);
/// ```
#[macro_export]
macro_rules! fiber_local {
    ($($(#[$attribute:meta])* $visibility:vis static $name:ident: $kind:ty = $value:expr);+ $(;)?) => {$(
        $(#[$attribute])*
        $visibility static $name: $crate::LocalKey<$kind> = $crate::LocalKey::new(|| $value);
    )+};
}

/// The key to a [`fiber_local!`].
pub struct LocalKey<T>(fn() -> T);

impl<T: 'static> LocalKey<T> {
    /// A key whose values `make` makes. [`fiber_local!`] puts it in a `static`.
    pub const fn new(make: fn() -> T) -> Self {
        Self(make)
    }

    /// Calls `f` with the caller's value. `f` may wait.
    ///
    /// # Panics
    ///
    /// On a plain thread whose thread-locals have been dropped.
    pub fn with<R>(&'static self, f: impl FnOnce(&T) -> R) -> R {
        let value = self.find().unwrap_or_else(|| {
            let value = Rc::new(self.0());
            let entry = (ptr::from_ref(self).addr(), value.clone() as Rc<dyn Any>);
            with_locals(|locals| locals.values.push(entry)).expect("the thread's locals have been dropped");
            value
        });
        f(&value)
    }

    fn find(&'static self) -> Option<Rc<T>> {
        let key = ptr::from_ref(self).addr();
        let find = |store: &Store| Some(store.borrow().as_ref()?.values.iter().find(|entry| entry.0 == key)?.1.clone());
        with_store(find)??.downcast().ok()
    }
}

/// The caller's value, if it has used this key. It is no method, because those are part of `tollfree`'s API.
pub fn existing_local<T: 'static>(key: &'static LocalKey<T>) -> Option<Rc<T>> {
    key.find()
}

impl<T> fmt::Debug for LocalKey<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalKey").finish_non_exhaustive()
    }
}

/// Names the calling fiber, for [`name`], `tollfree trace` and the report of a stack overflow.
pub fn set_name(name: &str) {
    if let Some(host) = host() {
        // SAFETY: the bytes are lent for the call.
        unsafe { (host.set_name)(name.as_ptr(), name.len()) };
    }
    with_locals(|locals| locals.name = Some(name.into()));
}

/// The calling fiber's name, if it has been [given one](set_name).
pub fn name() -> Option<String> {
    with_store(|store| store.borrow().as_ref()?.name.clone())?
}

fn with_locals<T>(f: impl FnOnce(&mut Locals) -> T) -> Option<T> {
    with_store(|store| f(store.borrow_mut().get_or_insert_default()))
}

/// `None` on a thread that is ending. `f` must not wait.
fn with_store<T>(f: impl FnOnce(&Store) -> T) -> Option<T> {
    unsafe extern "C" fn free(store: *mut c_void) {
        // SAFETY: this is the box from below, and the host gives it up once.
        let store = unsafe { Box::from_raw(store.cast::<Store>()) };
        empty(&store);
    }
    if on_fiber() {
        return with_running(|fiber| f(&fiber.locals));
    }
    let Some(host) = host() else { return THREAD_LOCALS.try_with(f).ok() };
    // SAFETY: the slot lasts until the fiber ends, and holds null or the box that is made here.
    unsafe {
        let slot = &*(host.slot)(free);
        if slot.get().is_null() {
            slot.set(Box::into_raw(Box::<Store>::default()).cast());
        }
        Some(f(&*slot.get().cast::<Store>()))
    }
}

/// Drops the calling fiber's locals, and its name. Their destructors may wait.
#[inline(always)]
pub(crate) fn drop_locals() {
    with_running(|fiber| {
        if fiber.locals.borrow().is_some() {
            empty(&fiber.locals)
        }
    })
    .unwrap_or_else(drop_hosted_locals);
}

#[cold]
fn drop_hosted_locals() {
    if host().is_some() {
        // The store stays in place while its values' destructors wait.
        with_store(empty);
    }
}

#[cold]
fn empty(store: &Store) {
    let newest = || store.borrow_mut().as_mut()?.values.pop();
    while let Some(value) = newest() {
        // The panic has been reported, and the fiber must still end.
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| drop(value))) {
            mem::forget(payload);
        }
    }
    store.take();
}

/// Gives the thread the running fiber's locals, for a fiber that is about to carry on as that thread.
pub(crate) fn inherit_locals() {
    if let Some(locals) = with_running(|fiber| fiber.locals.try_borrow_mut().ok()?.take()).flatten() {
        let _ = THREAD_LOCALS.try_with(|store| mem::forget(store.replace(Some(locals))));
    }
}
