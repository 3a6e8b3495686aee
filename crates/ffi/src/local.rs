//! Fibers' names, and fiber-locals.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::NonNull;

use tollfree_fiber::existing_local;

use crate::arguments::{Opaque, Out, given, text};
use crate::outcome::status;

export!(tollfree_set_name, tollfree_name, tollfree_local_set, tollfree_local_get);

type Key = Option<NonNull<c_void>>;
type Destructor = extern "C-unwind" fn(Opaque);

struct Local {
    key: NonNull<c_void>,
    value: Opaque,
    destructor: Option<Destructor>,
}

impl Drop for Local {
    fn drop(&mut self) {
        self.destructor.into_iter().for_each(|destructor| destructor(self.value));
    }
}

tollfree::fiber_local! {
    static NAME: RefCell<CString> = RefCell::default();
    static LOCALS: RefCell<Vec<Local>> = RefCell::default();
}

unsafe extern "C" fn tollfree_set_name(name: *const c_char) -> c_int {
    status(|| {
        let name = text(name, "name")?;
        tollfree::set_name(name);
        NAME.with(|own| own.replace(CString::new(name).unwrap_or_default()));
        Ok(())
    })
}

extern "C" fn tollfree_name() -> *const c_char {
    existing_local(&NAME).map_or(c"".as_ptr(), |name| name.borrow().as_ptr())
}

extern "C" fn tollfree_local_set(key: Key, value: Opaque, destructor: Option<Destructor>) -> c_int {
    status(|| {
        let key = given(key, "key")?;
        LOCALS.with(|locals| {
            let locals = &mut *locals.borrow_mut();
            match locals.iter_mut().find(|local| local.key == key) {
                Some(local) => (local.value, local.destructor) = (value, destructor),
                None => locals.push(Local { key, value, destructor }),
            }
        });
        Ok(())
    })
}

unsafe extern "C" fn tollfree_local_get(key: Key, value: Out<Opaque>) -> c_int {
    status(|| {
        let (key, place) = (given(key, "key")?, given(value, "value")?);
        let find = |locals: &RefCell<Vec<Local>>| Some(locals.borrow().iter().find(|local| local.key == key)?.value);
        place.write(existing_local(&LOCALS).and_then(|locals| find(&locals)).unwrap_or(Opaque::NULL));
        Ok(())
    })
}
