//! Setting the switches that outlast a process's page, which `tollfree_observe::off` describes.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, thread};

use procfs::FromRead;
use procfs::process::{LimitValue, Limits, Status};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid, geteuid, prlimit};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use tollfree_observe::off;
use tollfree_socket::settings::{self, Rendezvous};

use crate::text::printable;

/// The rendezvous folder that a program would use if it were started from here.
fn rendezvous() -> Option<Vec<u8>> {
    let chosen = env::var_os(OsStr::from_bytes(settings::RENDEZVOUS.to_bytes())).unwrap_or_default();
    Rendezvous::parse(chosen.as_bytes()).unwrap_or(Rendezvous::Default).path().map(<[u8]>::to_vec)
}

/// Whether the host's switch holds for the caller.
pub fn is_host_off() -> bool {
    off::holds_for_host(rendezvous().as_deref())
}

/// Whether the caller has a pid namespace other than the first, whose inode the kernel fixes.
pub fn is_contained() -> bool {
    fs::read_link("/proc/self/ns/pid").is_ok_and(|namespace| namespace != Path::new("pid:[4026531836]"))
}

/// Sets or clears the caller's switch for the host, in each folder that exists. A container shares its rendezvous folder with
/// programs that it may not control, so it has only the switch in its own `/dev/shm`.
pub fn switch_host(is_off: bool) -> io::Result<()> {
    let file = |folder: &[u8]| {
        let mut buffer = [0; size_of::<off::Path>()];
        Some(PathBuf::from(OsStr::from_bytes(off::path(&mut buffer, folder, geteuid().as_raw())?.to_bytes())))
    };
    let (chosen, mut outcome) = (rendezvous(), Ok(()));
    let shared = [Rendezvous::USUAL.as_bytes()].into_iter().chain(chosen.as_deref()).filter(|_| !is_contained());
    for path in [off::FOLDER].into_iter().chain(shared).filter_map(file) {
        let is_own = rustix::fs::lstat(&path).is_ok_and(|file| off::is_switch_of(geteuid().as_raw(), &file));
        let changed = match (is_off, is_own) {
            (true, false) => create(&path),
            (false, true) => fs::remove_file(&path),
            _ => Ok(()),
        };
        match changed {
            Err(error)
                if error.kind() != ErrorKind::NotFound || path.as_os_str().as_bytes().starts_with(off::FOLDER) =>
            {
                let (path, verb) = (printable(&path.to_string_lossy()), if is_off { "make" } else { "remove" });
                outcome = Err(io::Error::other(format!(
                    "cannot {verb} '{path}', which is the switch for new programs: {error}"
                )));
            }
            _ => {}
        }
    }
    outcome
}

/// Takes the name by a rename, which follows no link that another user may have put there.
fn create(path: &Path) -> io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    // systemd-tmpfiles does not age a file that has the sticky bit.
    file.as_file().set_permissions(Permissions::from_mode(0o1644))?;
    if fs::symlink_metadata(path).is_ok_and(|status| status.is_dir()) {
        fs::remove_dir_all(path)?;
    }
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

/// Puts the mark on a process, or takes it off. It is no error if the process has ended.
pub fn switch_process(pid: u32, is_off: bool) -> io::Result<()> {
    let Ok(Limits { max_file_locks: limit, .. }) = Limits::from_file(format!("/proc/{pid}/limits")) else {
        return Ok(());
    };
    let value = |limit| if let LimitValue::Value(value) = limit { Some(value) } else { None };
    let limit = Rlimit { current: value(limit.soft_limit), maximum: value(limit.hard_limit) };
    if (limit == off::marked(limit)) == is_off {
        return Ok(());
    }
    let wanted = if is_off { off::marked(limit) } else { Rlimit { current: limit.maximum, ..limit } };
    let set = || prlimit(Pid::from_raw(pid as i32), Resource::Locks, wanted).map(drop);
    // Root in a container lacks CAP_SYS_RESOURCE, and then needs the process's own real ids. They end with the thread.
    let set_as_owner = || {
        let status = Status::from_file(format!("/proc/{pid}/status")).map_err(|_| Errno::SRCH)?;
        set_thread_res_gid(Gid::from_raw(status.rgid), None, None)?;
        set_thread_res_uid(Uid::from_raw(status.ruid), None, None).and_then(|()| set())
    };
    match set().or_else(|error| thread::scope(|scope| scope.spawn(set_as_owner).join().unwrap_or(Err(error)))) {
        Err(Errno::SRCH) => Ok(()),
        outcome => Ok(outcome?),
    }
}
