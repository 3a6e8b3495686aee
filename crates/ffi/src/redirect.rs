//! Redirection.

use std::ffi::{c_int, c_uint};
use std::mem;

use tollfree::Sets;

use crate::failure::refuse;
use crate::fiber::require_fiber;
use crate::outcome::status;
use crate::settings::REDIRECTABLE;

export!(tollfree_redirect);

extern "C" fn tollfree_redirect(sets: c_uint) -> c_int {
    status(|| {
        if sets >> REDIRECTABLE.len() != 0 {
            return refuse(libc::EINVAL, format!("sets is {sets:#x}, which has bits outside TOLLFREE_ALL"));
        }
        require_fiber("redirect its calls")?;
        let chosen = (0..).zip(REDIRECTABLE).filter(|(bit, _)| sets & 1 << bit != 0);
        // The sets stay until the next call, or the fiber's end.
        mem::forget(tollfree::redirect(chosen.fold(Sets::NONE, |all, (_, (_, set))| all | set))?);
        Ok(())
    })
}
