//! Whether a program's file lets the library in. It is read, never run.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::elf::{EM_X86_64, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache};
use rustix::fs::{Mode, getxattr};
use rustix::process::{getgid, getuid};

use super::causes::{Cause, Finding};
use crate::text::printable;

/// The kernel follows no more `#!` lines than this.
const MOST_SCRIPTS: usize = 5;

/// Finds a program as `execvp` would.
pub fn locate(name: &OsStr) -> io::Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let path = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let is_program = |path: &PathBuf| fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    let found = std::env::split_paths(&path).map(|folder| folder.join(name)).find(is_program);
    found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "it is not in PATH"))
}

/// Whether a command leads to musl's loader, which ends the program rather than run it without the library.
pub fn is_musl(command: &OsStr) -> bool {
    locate(command).and_then(|path| obstacle(&path)).is_ok_and(|found| found.is_some_and(|it| it.cause == Cause::Musl))
}

/// What keeps the library out of a program, or out of its interpreter.
pub fn obstacle(path: &Path) -> io::Result<Option<Finding>> {
    let mut path = path.to_owned();
    for _ in 0..MOST_SCRIPTS {
        if !fs::metadata(&path)?.is_file() {
            return Err(io::Error::other("it is not a file"));
        }
        let mut start = Vec::new();
        File::open(&path)?.take(256).read_to_end(&mut start)?;
        match start.strip_prefix(b"#!") {
            Some(line) => {
                path = interpreter(line).map_err(|error| io::Error::other(format!("its interpreter: {error}")))?
            }
            None if start.starts_with(b"\x7fELF") => return Ok(linkage(&path)?.or(privilege(&path))),
            None => break,
        }
    }
    Err(io::Error::other("it is neither an ELF program nor a script that leads to one"))
}

fn interpreter(line: &[u8]) -> io::Result<PathBuf> {
    let line = line.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let first = Path::new(OsStr::from_bytes(words.next().unwrap_or_default()));
    match words.find(|word| !word.starts_with(b"-") && !word.contains(&b'=')) {
        Some(program) if first.ends_with("env") => locate(OsStr::from_bytes(program)),
        _ => fs::metadata(first).map(|_| first.into()),
    }
}

/// How an ELF file's linking keeps the library out, if it does.
pub fn linkage(path: &Path) -> io::Result<Option<Finding>> {
    let (file, order) = (&ReadCache::new(File::open(path)?), LittleEndian);
    let Some(header) = FileHeader64::parse(file).ok().filter(|header| header.e_machine(order) == EM_X86_64) else {
        return Ok(Some(Cause::Foreign.seen(format!("{} is not an x86-64 program", name(path)))));
    };
    let segments = header.program_headers(order, file).map_err(io::Error::other)?;
    let loader =
        segments.iter().find_map(|segment| segment.interpreter(order, file).ok()?).map(String::from_utf8_lossy);
    let is_go = header.sections(order, file).is_ok_and(|sections| {
        [&b".go.buildinfo"[..], b".note.go.buildid"].iter().any(|name| sections.section_by_name(order, name).is_some())
    });
    Ok(match loader {
        _ if is_go => Some(Cause::Go.seen(format!("{} is a Go program", name(path)))),
        None => Some(Cause::Static.seen(format!("{} is linked statically, so it loads no library", name(path)))),
        Some(loader) if loader.contains("ld-musl") => Some(Cause::Musl.seen(format!("{} uses musl", name(path)))),
        Some(_) => None,
    })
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
