//! What the counters cannot say, asked of the kernel.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Instant;

use procfs::process::{LimitValue, Process};
use rustix::net::{AddressFamily, SocketType, netlink, socket};
use tollfree_observe::{Unpatched, off};
use tollfree_socket::settings::{Rendezvous, Settings};
use tollfree_startup::seccomp::Filters;
use tollfree_sys::quota;

use super::causes::{Cause, Finding};
use super::program;
use crate::inspect::{Target, processes};
use crate::run::rendezvous;
use crate::{advice, text};

/// What would hinder a program that was started from here. `allows_tollfree` tries this process's seccomp filters.
pub fn surroundings(allows_tollfree: impl FnOnce(Filters) -> bool) -> impl Iterator<Item = Finding> {
    let refusal = socket(AddressFamily::NETLINK, SocketType::DGRAM, Some(netlink::SOCK_DIAG)).err();
    let netlink = refusal.map(|error| Cause::NetlinkRefused.seen(format!("sock_diag cannot be opened here: {error}")));
    let seccomp = match Filters::current() {
        Filters::Unknown => Some(Cause::NoProc.seen("/proc is not mounted here")),
        filters if allows_tollfree(filters) => None,
        _ => Some(Cause::Sandboxed.seen("a seccomp filter here kills for one of tollfree's system calls")),
    };
    let folder = with_settings(std::process::id(), |settings| {
        let choice = settings.ok()?.rendezvous;
        let cause = if choice == Rendezvous::Default { Cause::DefaultFolder } else { Cause::Folder };
        rendezvous::open(choice).err().map(|complaint| cause.seen(complaint))
    });
    [variables(std::process::id()), folder, seccomp, netlink, quota(std::process::id())].into_iter().flatten()
}

/// Why a process keeps no counters, unless that is only because it has used no socket yet.
pub fn without_counters(pid: u32) -> Option<Finding> {
    let (process, title) = (Process::new(pid as i32).ok()?, Target::open(pid).ok()?.title());
    if let Some(finding) = variables(pid) {
        return Some(finding);
    }
    let tried = with_settings(pid, |settings| settings.ok()?.filters_at_launch);
    let sandboxed = || Cause::Sandboxed.seen(format!("{title} is under a seccomp filter that may not allow our calls"));
    if !processes::is_launched(pid) {
        if tried.is_some_and(|tried| has_more_filters(pid, tried)) {
            return Some(sandboxed());
        }
        // A program in another mount namespace can still be opened this way.
        if let Some(finding) = program::why_left_out(format!("/proc/{pid}/exe").as_ref(), tried.is_some()) {
            return Some(finding);
        }
        let not_launched = || {
            Cause::NotLaunched.seen(format!("{title} has not loaded the library")).with_fix(advice::launch(pid, false))
        };
        return privileged(pid).or_else(|| Some(not_launched()));
    }
    if let Some(finding) = unpatched(pid) {
        return Some(finding);
    }
    if let LimitValue::Value(limit) = process.limits().ok()?.max_open_files.soft_limit
        && process.fd_count().ok()? as u64 + 2 >= limit
    {
        return Some(Cause::Descriptors.seen(format!("{title} is at its limit of {limit} open files")));
    }
    if fs::symlink_metadata(format!("/proc/{pid}/root/proc/self"))
        .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        return Some(Cause::NoProc.seen(format!("{title} has no /proc")));
    }
    has_more_filters(pid, tried.unwrap_or(0)).then(sandboxed)
}

/// What would keep tollfree out of a running program, were it started again under `run`.
pub fn obstacle_in_process(pid: u32) -> Option<Finding> {
    let file = PathBuf::from(format!("/proc/{pid}/exe"));
    program::why_left_out(&file, false).or_else(|| privileged(pid)).or_else(|| program::unknown_code(&file))
}

fn privileged(pid: u32) -> Option<Finding> {
    let is_secure = *Process::new(pid as i32).ok()?.auxv().ok()?.get(&libc::AT_SECURE)? != 0;
    let title = text::title(&processes::name(pid).ok()?, pid);
    is_secure.then(|| {
        Cause::Setuid.seen(format!("{title} gained privileges at its start, so the loader ignores LD_PRELOAD"))
    })
}

/// The finding for a process whose page is switched off.
pub fn switched_off(title: &str, pid: u32) -> Finding {
    match off::holds_for_host(Some(Rendezvous::USUAL.as_bytes())) {
        true => {
            Cause::Off.seen(format!("{title} is switched off, with the whole host")).with_fix("tollfree ctl --all on")
        }
        false => Cause::Off
            .seen(format!("{title} is switched off"))
            .with_fix(format!("tollfree ctl {} on", processes::master(pid))),
    }
}

/// Why some of a process's code has no jumps, if it says so.
pub fn unpatched(pid: u32) -> Option<Finding> {
    let why = match Unpatched::find(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps")).ok()?))? {
        Unpatched::ReadOnly => "the kernel refuses both /proc/self/mem and mprotect",
        Unpatched::UnknownCode => "it holds a breakpoint, a hook or code that tollfree does not know",
        Unpatched::Threads => "the program had a second thread by then",
    };
    Some(
        Cause::Unpatched.seen(format!("{} could not patch its code in memory: {why}", Target::open(pid).ok()?.title())),
    )
}

fn has_more_filters(pid: u32, tried: u32) -> bool {
    let filters = CString::new(format!("/proc/{pid}/status")).map(|status| Filters::listed_in(&status));
    matches!(filters, Ok(Filters::Count(count)) if count > tried) || filters == Ok(Filters::Uncounted)
}

fn variables(pid: u32) -> Option<Finding> {
    with_settings(pid, |settings| match settings {
        Ok(settings) => {
            settings.off.then(|| Cause::Off.seen("TOLLFREE_OFF is set").with_fix("start it without that variable"))
        }
        Err(invalid) => {
            Some(Cause::Off.seen(text::printable(&invalid)).with_fix("correct that variable, and start it again"))
        }
    })
}

fn with_settings<T>(pid: u32, judge: impl FnOnce(Result<Settings<'_>, String>) -> Option<T>) -> Option<T> {
    let variables = Process::new(pid as i32).ok()?.environ().ok()?;
    let get = |name: &std::ffi::CStr| Some(variables.get(std::ffi::OsStr::from_bytes(name.to_bytes()))?.as_bytes());
    judge(Settings::from_variables(get).map_err(|invalid| invalid.to_string()))
}

pub fn quota(pid: u32) -> Option<Finding> {
    let small = quota::is_small_for(&CString::new(format!("/proc/{pid}/cgroup")).ok()?);
    small.then(|| Cause::Quota.seen("its control group allows less than two CPUs, so waits do not spin"))
}

/// How long each thread has been ready to run without a CPU.
pub struct Delays<'a> {
    targets: &'a [Target],
    since: Instant,
    before: HashMap<(usize, u32), u64>,
}

impl<'a> Delays<'a> {
    pub fn start(targets: &'a [Target]) -> Self {
        Self { targets, since: Instant::now(), before: delays(targets) }
    }

    pub fn crowding(self) -> Option<Finding> {
        let grown = |(key, now): ((usize, u32), u64)| Some((now.saturating_sub(*self.before.get(&key)?), key.0));
        let (delay, target) = delays(self.targets).into_iter().filter_map(grown).max()?;
        let percent = (100 * u128::from(delay) / self.since.elapsed().as_nanos().max(1)).min(100);
        let title = self.targets[target].title();
        let finding = Cause::Crowded.seen(format!("{title} waited for a CPU {percent}% of the time"));
        let fix = finding.fix.replace("PID", &processes::master(self.targets[target].pid).to_string());
        (percent >= 30).then(|| finding.with_fix(fix))
    }
}

fn delays(targets: &[Target]) -> HashMap<(usize, u32), u64> {
    let threads = |(index, target): (usize, &Target)| {
        processes::run_delays(target.pid).into_iter().map(move |(thread, delay)| ((index, thread), delay))
    };
    targets.iter().enumerate().flat_map(threads).collect()
}
