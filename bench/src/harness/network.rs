//! A private loopback device, and the kernel's count of the bytes that crossed it.
#![expect(unsafe_code, reason = "`unshare` and an `ioctl`")]

use std::{fs, io, os::fd::AsRawFd, os::unix::net::UnixDatagram};

use anyhow::{Context, Result, ensure};
use rustix::process::{getegid, geteuid};

/// Moves this process to a network namespace of its own, where the counters see nobody else. False if not allowed.
pub fn isolate() -> Result<bool> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let user = if uid == 0 { 0 } else { libc::CLONE_NEWUSER };
    // SAFETY: these flags leave the descriptor table and the address space alone.
    if unsafe { libc::unshare(libc::CLONE_NEWNET | user) } != 0 {
        return Ok(false);
    }
    if user != 0 {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    raise_loopback()?;
    Ok(true)
}

fn raise_loopback() -> Result<()> {
    let socket = UnixDatagram::unbound()?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ },
    };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    // SAFETY: the kernel reads one `ifreq`, which outlives the call.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) };
    ensure!(status == 0, "cannot bring up the loopback device: {}", io::Error::last_os_error());
    Ok(())
}

/// The device that joins a container of the benchmarks' to its bridge.
pub const CONTAINER_DEVICE: &str = "tollfree0";
/// The one that joins two hosts. A gateway's bytes cross it too, so each of its packets counts as this many bytes.
pub const HOST_DEVICE: &str = "tollfree1";
const PACKET: u64 = 1500;

/// Runs `work`, and also returns how many bytes crossed the loopback device or a container's meanwhile, headers included.
pub fn metered<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let read = || -> Result<u64> {
        let table = fs::read_to_string("/proc/thread-self/net/dev")?;
        let (received, sent) = (counter(&table, CONTAINER_DEVICE, 0), counter(&table, CONTAINER_DEVICE, 8));
        let packets: u64 = [1, 9].into_iter().filter_map(|column| counter(&table, HOST_DEVICE, column)).sum();
        Ok(loopback_bytes(&table).context("no loopback device in /proc/net/dev")?
            + packets * PACKET
            + received.unwrap_or(0)
            + sent.unwrap_or(0))
    };
    let before = read()?;
    let result = work()?;
    Ok((result, (read()? - before) as f64))
}

fn loopback_bytes(table: &str) -> Option<u64> {
    counter(table, "lo", 0)
}

fn counter(table: &str, device: &str, column: usize) -> Option<u64> {
    let counters = table.lines().find_map(|line| line.trim_start().strip_prefix(device)?.strip_prefix(':'))?;
    counters.split_whitespace().nth(column)?.parse().ok()
}

#[test]
fn finds_the_loopback_device_among_others() {
    assert_eq!(loopback_bytes(" face |bytes packets\n  wlo: 7 1\n    lo:123456789012 9\n"), Some(123_456_789_012));
    assert_eq!(loopback_bytes("  eth0: 7 1\n"), None);
}
