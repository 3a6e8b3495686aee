//! Which paths are fit to load code from.
//!
//! The loader opens the path again at every exec, long after our check. So it is not enough that the file is right now:
//! no other user may be able to change anything on the way to it.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use rustix::process::geteuid;

use crate::preload;

/// Who must be able to load the library.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audience {
    Everyone,
    ThisUser,
}

/// Resolves a file or folder to a path with no symbolic links, or says why it is unfit.
pub(super) fn resolve(path: &Path, audience: Audience) -> io::Result<PathBuf> {
    let path = fs::canonicalize(path)?;
    if !preload::can_express(&path) {
        return Err(io::Error::other("LD_PRELOAD cannot hold a path with a space, a colon or a dollar sign"));
    }
    // Whoever owns `/` is in charge, and in a user namespace that is not uid 0.
    let trusted = [0, geteuid().as_raw(), fs::metadata("/")?.uid()];
    // From the top down, so that a step cannot be swapped once the steps above it have passed.
    let mut step = PathBuf::new();
    for component in &path {
        step.push(component);
        let entry = fs::symlink_metadata(&step)?;
        if !trusted.contains(&entry.uid()) || lets_others_replace(&entry) {
            return Err(io::Error::other(format!("another user can change {}", step.display())));
        }
        if audience == Audience::Everyone && !lets_everyone_in(&entry) {
            return Err(io::Error::other(format!("other users cannot read {}", step.display())));
        }
    }
    if statvfs(&path)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    Ok(path)
}

/// Whether anyone but the owner may write. The group's bits also bound what an access control list grants.
pub(super) fn lets_others_write(entry: &Metadata) -> bool {
    mode(entry).intersects(Mode::WGRP | Mode::WOTH)
}

/// In a sticky folder such as `/tmp`, others can add entries but cannot touch ours.
fn lets_others_replace(entry: &Metadata) -> bool {
    lets_others_write(entry) && !(entry.is_dir() && mode(entry).contains(Mode::SVTX))
}

fn lets_everyone_in(entry: &Metadata) -> bool {
    mode(entry).contains(if entry.is_dir() { Mode::XGRP | Mode::XOTH } else { Mode::RGRP | Mode::ROTH })
}

fn mode(entry: &Metadata) -> Mode {
    Mode::from_raw_mode(entry.mode())
}
