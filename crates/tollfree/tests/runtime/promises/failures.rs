//! A stack overflow names its fiber, and a panic ends one fiber.

use std::hint::black_box;
use std::io::{ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::sync::Mutex;

use tollfree::{Group, yield_now};

use crate::support::*;

everywhere!(
    a_panic_ends_one_fiber,
    calls_made_while_unwinding_do_not_switch,
    a_destructor_can_wait_for_a_sibling_while_unwinding
);

fn overflow_is_reported(refused: &[i64]) {
    fn descend(depth: u64) -> u64 {
        if black_box(depth) == u64::MAX { 0 } else { black_box([descend(depth + 1); 32])[7] }
    }
    let line = line!() + 2;
    let output = in_own_process(&[], || {
        let main = |_| (spawn(|| ()).join(), spawn(|| descend(0)).join().is_ok()).1;
        refusing(refused, || try_run(Group::new().name("deep"), main)).unwrap();
    });
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(report.contains(&format!("fiber 2 of client 'deep-0', spawned at {}:{line}:", file!())), "{report}");
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
}

#[test]
fn an_overflow_names_its_fiber() {
    overflow_is_reported(&[]);
}

#[test]
fn an_overflow_names_its_fiber_where_guards_need_mprotect() {
    overflow_is_reported(&[libc::SYS_madvise]);
}

#[test]
fn the_smallest_stack_has_room_to_report_a_panic() {
    passes_in_own_process(&[("RUST_BACKTRACE", "full")], || {
        let group = Group::new().stack_size(16 << 10);
        assert_eq!(On::Uring.run_group(group, |_| spawn(|| panic!("small")).join().is_err()), [true]);
    });
}

fn a_panic_ends_one_fiber(on: On) {
    struct PanicsWhenDropped;
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            panic!("an unwanted result");
        }
    }
    on.run(|| {
        let ((near, mut far), (doomed, watcher)) = (tcp_pair(), tcp_pair());
        let sibling = spawn(move || read_byte(near).unwrap());
        drop(spawn(|| PanicsWhenDropped));
        let panicked = spawn(move || {
            let _owned = doomed;
            pause();
            panic!("just this one")
        });
        assert_eq!(panicked.join().unwrap_err().downcast_ref(), Some(&"just this one"));
        assert_eq!(read_byte(watcher).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        far.write_all(&[4]).unwrap();
        assert_eq!(sibling.join().unwrap(), 4);
    });
}

fn calls_made_while_unwinding_do_not_switch(on: On) {
    struct Farewell(tollfree::net::TcpStream);
    impl Drop for Farewell {
        fn drop(&mut self) {
            yield_now();
            pause();
            self.0.write_all(&[tollfree::blocking(|| 8)]).unwrap();
        }
    }
    on.run(|| {
        let ((near, far), mutex) = (tcp_pair(), Mutex::new(()));
        let guard = mutex.lock().unwrap();
        let unwinder = spawn(move || {
            let _farewell = Farewell(near);
            panic!("unwinding")
        });
        yield_now();
        drop(guard);
        assert!(unwinder.is_finished() && !mutex.is_poisoned());
        assert_eq!(read_byte(far).unwrap(), 8);
    });
}

fn a_destructor_can_wait_for_a_sibling_while_unwinding(on: On) {
    struct Farewell(tollfree::net::TcpStream);
    impl Drop for Farewell {
        fn drop(&mut self) {
            self.0.write_all(&[1]).unwrap();
            assert_eq!(read_byte(&self.0).unwrap(), 2);
        }
    }
    on.run(|| {
        let (near, mut far) = tcp_pair();
        let unwinder = spawn(move || {
            let _farewell = Farewell(near);
            std::panic::resume_unwind(Box::new(()))
        });
        assert_eq!(read_byte(&far).unwrap(), 1);
        far.write_all(&[2]).unwrap();
        assert!(unwinder.join().is_err() && !std::thread::panicking());
    });
}
