//! C code on a Rust program's fibers, where the library and the program each have a copy of the runtime.

#![allow(unsafe_code)] // It calls C, and runs a group.

use std::ffi::{CStr, CString, c_void};
use std::time::Duration;
use std::{env, mem, thread};

use tollfree::{Group, spawn};

use crate::build;
use crate::support::{launched, needs, run};

const LIBRARY: &str = "TOLLFREE_TEST_GUEST";

#[test]
fn c_code_on_a_rust_fiber_sees_that_fiber() {
    let Ok(path) = env::var(LIBRARY) else {
        if needs(&["cc"]) {
            let library = build("guest.c", &["-shared", "-fPIC"]);
            for back_end in ["auto", "epoll"] {
                let mut copy = launched(env::current_exe().unwrap());
                copy.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(LIBRARY, library.as_ref());
                assert!(run(copy.env("TOLLFREE_BACKEND", back_end)).contains("1 passed"));
            }
        }
        return;
    };
    let path = CString::new(path).unwrap();
    // SAFETY: each of these functions of the library's takes nothing and returns nothing.
    let find = |name: &CStr| unsafe {
        let function = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr());
        mem::transmute::<*mut c_void, Option<extern "C" fn()>>(function).unwrap()
    };
    let [consume, produce, cancelled, late] =
        [c"consume", c"produce", c"expect_cancellation", c"expect_deadline"].map(find);
    let main = |_| {
        let consumer = spawn(move || (consume(), tollfree::name()).1).unwrap();
        spawn(move || produce()).unwrap();
        assert_eq!(consumer.join().unwrap().as_deref(), Some("consumer"));
        let sleeper = spawn(move || cancelled()).unwrap();
        tollfree::with_timeout(Duration::from_millis(5), || late());
        sleeper.cancel();
        sleeper.join().unwrap();
    };
    // SAFETY: no fiber keeps a reference in a thread-local.
    unsafe { Group::new().run(main) }.unwrap();
}
