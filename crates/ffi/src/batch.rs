//! Any system calls, in one batch.

use std::ffi::{c_int, c_long};
use std::io;

use tollfree::Syscall;
use tollfree_fiber::ending_on_signal;

use crate::arguments::array;
use crate::failure::Failure;
use crate::outcome::status;
use crate::waits::within_timeout;

export!(tollfree_batch);

/// `tollfree_syscall`.
#[repr(C)]
struct Call {
    number: c_long,
    arguments: [usize; 6],
    result: c_long,
}

unsafe extern "C" fn tollfree_batch(calls: *mut Call, count: usize) -> c_int {
    status(|| {
        let calls = array(calls, count, "calls")?;
        let batch = || tollfree::batch(calls.iter().map(|call| Syscall::new(call.number, call.arguments)));
        let (results, was_signalled) = ending_on_signal(|| within_timeout(batch));
        let negated = |error: io::Error| match Failure::from(error).errno {
            libc::ETIMEDOUT | libc::ECANCELED if was_signalled => -c_long::from(libc::EINTR),
            errno => -c_long::from(errno),
        };
        for (call, result) in calls.iter_mut().zip(results?) {
            call.result = result.map_or_else(negated, |value| value as c_long);
        }
        Ok(())
    })
}
