//! The off switches that hold for programs which have yet to start. A process consults them when it makes its page.
//!
//! - **For a family**, the switch is a mark on `RLIMIT_LOCKS`, which Linux has ignored since 2.4.25. Another process can
//!   set it, `fork` and `exec` keep it whatever happens to the environment, and it ends with the last process that has it.
//! - **For a host**, it is an empty file that belongs to root or to the process's own user.

use core::ffi::CStr;

use rustix::fs::{AtFlags, CWD, FileType, Stat, statat};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit};
use tollfree_sys::text;

/// The folder of the host's switches. Services see it even with a private `/tmp`, and a boot empties it. A container has
/// its own, so there is a second file in the rendezvous folder.
pub const FOLDER: &[u8] = b"/dev/shm";

/// Room for the path of a host's switch.
pub type Path = [u8; 280];

/// The limit that marks a process as off: its soft value is one below its hard one.
pub fn marked(limit: Rlimit) -> Rlimit {
    Rlimit { current: Some(limit.maximum.unwrap_or(u64::MAX).wrapping_sub(1)), ..limit }
}

/// The path of a user's switch in a folder, unless that is too long.
pub fn path<'a>(buffer: &'a mut Path, folder: &[u8], user: u32) -> Option<&'a CStr> {
    let (start, rest) = buffer.split_at_mut_checked(folder.len())?;
    start.copy_from_slice(folder);
    let length = folder.len() + text::format(rest, format_args!("/tollfree-off-{user}\0")).len();
    CStr::from_bytes_with_nul(&buffer[..length]).ok()
}

/// Whether a file is that user's doing. Anyone can make one with the name, or link one that they may write.
pub fn is_switch_of(user: u32, file: &Stat) -> bool {
    file.st_uid == user && FileType::from_raw_mode(file.st_mode).is_file() && file.st_mode & 0o022 == 0
}

/// Whether the host is switched off for this process's user.
pub fn holds_for_host(rendezvous: Option<&[u8]>) -> bool {
    let is_set = |folder, user| {
        let status =
            path(&mut [0; size_of::<Path>()], folder, user).map(|path| statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW));
        matches!(status, Some(Ok(file)) if is_switch_of(user, &file))
    };
    let own = geteuid().as_raw();
    [FOLDER].into_iter().chain(rendezvous).any(|folder| is_set(folder, 0) || (own != 0 && is_set(folder, own)))
}

/// Whether either switch holds for this process.
pub(crate) fn holds(rendezvous: Option<&[u8]>) -> bool {
    let limit = getrlimit(Resource::Locks);
    limit == marked(limit) || holds_for_host(rendezvous)
}
