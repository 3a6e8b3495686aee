//! Two pinned processes, and buffers that lie alike for every contender.
#![expect(unsafe_code, reason = "forks, and maps memory")]

use std::os::unix::net::UnixStream;
use std::{io, process, ptr};

use anyhow::{Result, ensure};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};

use super::Trial;
use crate::harness::cpu;

/// Runs `near` here and `far`, which never ends by itself, in a child. A socket joins them. Call it before any thread.
pub fn run(
    trial: Trial,
    near: impl FnOnce(UnixStream) -> Result<f64>,
    far: impl FnOnce(UnixStream) -> Result<()>,
) -> Result<f64> {
    let (near_end, far_end) = UnixStream::pair()?;
    // SAFETY: a trial has one thread so far.
    let child = unsafe { libc::fork() };
    ensure!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
    let Some(child) = Pid::from_raw(child) else {
        drop(near_end);
        set_parent_process_death_signal(Some(Signal::KILL))?;
        cpu::confine(&trial.cpus[1..])?;
        // It fails when the near side leaves. If it fails sooner, so does the near side.
        process::exit(far(far_end).is_err().into());
    };
    drop(far_end);
    let result = cpu::confine(&trial.cpus[..1]).map_err(Into::into).and_then(|()| near(near_end));
    kill_process(child, Signal::KILL)?;
    waitpid(Some(child), WaitOptions::empty())?;
    result
}

/// Zeros on pages of their own, which are never unmapped.
pub fn map(size: usize, flags: MapFlags) -> Result<*mut u8> {
    // SAFETY: the kernel picks the address.
    Ok(unsafe { mmap_anonymous(ptr::null_mut(), size, ProtFlags::READ | ProtFlags::WRITE, flags)? }.cast())
}

/// Ones on private pages. The speed of a copy depends on where in a page it starts.
pub fn buffer(size: usize) -> Result<&'static mut [u8]> {
    // SAFETY: the mapping is new, and stays.
    let buffer = unsafe { std::slice::from_raw_parts_mut(map(size, MapFlags::PRIVATE)?, size) };
    buffer.fill(1);
    Ok(buffer)
}
