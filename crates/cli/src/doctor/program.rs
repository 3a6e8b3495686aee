//! Whether a program's file lets the library in. It is read, never run.

use std::ffi::{CStr, CString, OsStr};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustix::fs::{Mode, getxattr};
use rustix::process::{getgid, getuid};
use tollfree_startup::library;
use tollfree_startup::program::{self, Format, HEAD, Linkage, Loader, MOST_SCRIPTS, Target};

use super::causes::{Cause, Finding};
use crate::delivery;
use crate::text::printable;

/// Finds a program as `execvp` would.
pub fn locate(name: &OsStr) -> io::Result<PathBuf> {
    let (folders, take) = (env::var_os("PATH"), |path: &CStr| Some(OsStr::from_bytes(path.to_bytes()).into()));
    program::find(&c_string(name)?, folders.as_deref().map(OsStr::as_bytes), take)
        .map_err(|_| io::Error::new(ErrorKind::NotFound, "it is not in PATH"))
}

/// What keeps the library out of a program, or out of its interpreter.
pub fn obstacle(path: &Path) -> io::Result<Option<Finding>> {
    let mut path = path.to_owned();
    for _ in 0..=MOST_SCRIPTS {
        if !fs::metadata(&path)?.is_file() {
            return Err(io::Error::other("it is not a file"));
        }
        match Target::new(&c_string(&path)?).format(&mut [0; HEAD]) {
            Ok(Format::Script(line)) => {
                path = interpreter(line).map_err(|error| io::Error::other(format!("its interpreter: {error}")))?
            }
            Ok(Format::Elf(linkage)) => return Ok(describe(linkage, &path)?.or(privilege(&path))),
            Ok(Format::Text | Format::Other) => break,
            Err(error) => return Err(io::Error::other(format!("reading it and its loader: {error}"))),
        }
    }
    Err(io::Error::other("it is neither an ELF program nor a script that leads to one"))
}

/// The program that a `#!` line leads to. That of `env` is the one that `env` will start.
fn interpreter(line: &[u8]) -> io::Result<PathBuf> {
    let mut words = program::words(line);
    let first = Path::new(OsStr::from_bytes(words.next().unwrap_or_default()));
    match words.find(|word| !word.starts_with(b"-") && !word.contains(&b'=')) {
        Some(program) if first.ends_with("env") => locate(OsStr::from_bytes(program)),
        _ => fs::metadata(first).map(|_| first.into()),
    }
}

/// How an ELF file's linking keeps the library out, if it does.
pub fn linkage(path: &Path) -> io::Result<Option<Finding>> {
    describe(Target::new(&c_string(path)?).linkage()?, path)
}

fn describe(linkage: Linkage, path: &Path) -> io::Result<Option<Finding>> {
    let (cause, what) = match linkage {
        Linkage::Foreign => (Cause::Foreign, "is not an x86-64 program".into()),
        Linkage::Go => (Cause::Go, "is a Go program".into()),
        Linkage::Static => (Cause::Static, "is linked statically, so it loads no library".into()),
        Linkage::Musl => (Cause::Musl, "uses musl".into()),
        Linkage::Dynamic { loader: Loader::Ours, .. } => return Ok(None),
        Linkage::Dynamic { loader: Loader::Unknown, .. } => {
            (Cause::OldGlibc, "has a loader of its own, which is not that of glibc 2.33 or later".into())
        }
        Linkage::Dynamic { loader: Loader::Glibc(version), .. } => {
            if library::fits(delivery::library()?.as_os_str().as_bytes(), Loader::Glibc(version)) {
                return Ok(None);
            }
            (Cause::OldGlibc, format!("uses glibc 2.{version}, which is older than the library needs"))
        }
    };
    Ok(Some(cause.seen(format!("{} {what}", name(path)))))
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

fn privilege(path: &Path) -> Option<Finding> {
    let file = fs::metadata(path).ok()?;
    let mode = Mode::from_raw_mode(file.mode());
    let what = match () {
        () if mode.contains(Mode::SUID) && file.uid() != getuid().as_raw() => "is setuid",
        () if mode.contains(Mode::SGID | Mode::XGRP) && file.gid() != getgid().as_raw() => "is setgid",
        () if !getuid().is_root() && getxattr(path, "security.capability", &mut [0; 64]).is_ok() => "has capabilities",
        () => return None,
    };
    Some(Cause::Setuid.seen(format!("{} {what}, so the loader ignores LD_PRELOAD", name(path))))
}

/// A process's program is opened through `/proc`, but named by where that leads.
fn name(path: &Path) -> String {
    let target = fs::read_link(path).ok().filter(|_| path.starts_with("/proc"));
    printable(&target.as_deref().unwrap_or(path).to_string_lossy())
}
