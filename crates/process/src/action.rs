//! A signal's action, as the kernel keeps it.

use core::ffi::{c_int, c_ulong};

use tollfree_sys::arch::syscall;

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Action {
    /// The handler's address, `SIG_DFL` or `SIG_IGN`.
    pub handler: usize,
    /// The `SA_` flags.
    pub flags: c_ulong,
    /// Where the handler returns to, if the flags have `SA_RESTORER`.
    pub restorer: usize,
    /// The signals that are blocked while the handler runs.
    pub mask: u64,
}

impl Action {
    pub(crate) fn of(signal: c_int) -> Option<Self> {
        let mut action = Self::default();
        // SAFETY: the kernel writes one action.
        unsafe { syscall(libc::SYS_rt_sigaction, [signal as usize, 0, &raw mut action as usize, 8]) }.ok()?;
        Some(action)
    }

    /// # Safety
    ///
    /// The handler and the restorer must be fit for this signal.
    pub(crate) unsafe fn install(self, signal: c_int) {
        // SAFETY: the kernel reads one action, for which the caller answers.
        let _ = unsafe { syscall(libc::SYS_rt_sigaction, [signal as usize, &raw const self as usize, 0, 8]) };
    }

    pub(crate) fn has(self, flag: c_int) -> bool {
        self.flags & c_ulong::from(flag as u32) != 0
    }

    pub(crate) fn with(self, flag: c_int, is_set: bool) -> Self {
        let flag = c_ulong::from(flag as u32);
        Self { flags: if is_set { self.flags | flag } else { self.flags & !flag }, ..self }
    }
}
