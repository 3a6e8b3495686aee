//! A fiber leaves a call only after the kernel has finished with it.

use std::hint::black_box;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tollfree::yield_now;

use crate::support::*;

everywhere!(the_kernel_has_let_go_of_a_buffer_when_its_call_returns, a_group_outlasts_calls_in_flight_when_main_panics,);

fn the_kernel_has_let_go_of_a_buffer_when_its_call_returns(on: On) {
    on.run(|| {
        let (mut near, mut far) = tcp_pair();
        for round in 0..50 {
            let mut buffer = [0xAA; 64];
            let outcome = within(Duration::from_micros(20 * u64::from(round)), || near.read(&mut buffer));
            assert_eq!(errno(outcome), Some(libc::ETIMEDOUT));
            // A read that was still in flight would take this byte, and write it to the buffer.
            far.write_all(&[round]).unwrap();
            assert_eq!(read_byte(&near).unwrap(), round);
            assert_eq!(*black_box(&buffer), [0xAA; 64]);
        }
    });
}

fn a_group_outlasts_calls_in_flight_when_main_panics(on: On) {
    let received = Arc::new(AtomicBool::new(false));
    let outcome = std::panic::catch_unwind(|| {
        on.run(|| {
            let ((near, mut far), received) = (tcp_pair(), received.clone());
            spawn(move || received.store(read_byte(near).unwrap() == 7, Ordering::Relaxed));
            yield_now();
            spawn(move || {
                pause();
                far.write_all(&[7]).unwrap();
            });
            panic!("main gives up");
        })
    });
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"main gives up"));
    assert!(received.load(Ordering::Relaxed));
}
