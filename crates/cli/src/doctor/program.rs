//! Whether a program's file lets tollfree in. It is read, never run.

use std::ffi::{CStr, CString, OsStr};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustix::fs::{Mode, getxattr};
use rustix::process::{getgid, getuid};
use tollfree_raw::objects::{Calls, Found};
use tollfree_startup::elf::Elf;
use tollfree_startup::file::File;
use tollfree_startup::library;
use tollfree_startup::program::{self, Format, HEAD, Linkage, Loader, MOST_SCRIPTS, Target};
use tollfree_startup::seccomp::Filters;
use tollfree_startup::tracer::Tracer;
use tollfree_trap::Refusal;
use tollfree_trap::layout::{self, Span};

use super::causes::{Cause, Finding};
use crate::text::printable;
use crate::{delivery, run};

/// Finds a program as `execvp` would.
pub fn locate(name: &OsStr) -> io::Result<PathBuf> {
    let (folders, take) = (env::var_os("PATH"), |path: &CStr| Some(OsStr::from_bytes(path.to_bytes()).into()));
    program::find(&c_string(name)?, folders.as_deref().map(OsStr::as_bytes), take)
        .map_err(|_| io::Error::new(ErrorKind::NotFound, "it is not in PATH"))
}

/// What keeps tollfree out of a program, or out of its interpreter.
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
            Ok(Format::Elf(linkage)) => {
                let refusal = || needs_tracer(linkage).then(|| tracer_refusal(&path)).flatten();
                return Ok(foreign(linkage, &path)
                    .or(privilege(&path))
                    .or_else(refusal)
                    .or_else(|| unknown_code(&path)));
            }
            Ok(Format::Text | Format::Other) => break,
            Err(error) => return Err(io::Error::other(format!("reading it and its loader: {error}"))),
        }
    }
    Err(io::Error::other("it is neither an ELF program nor a script that leads to one"))
}

/// Whether a program is one that has a server started in another environment than its own.
pub fn indirect_start(name: &OsStr) -> Option<Finding> {
    let name = Path::new(name).file_name()?.to_str()?;
    let (how, fix) = match name {
        "pg_ctlcluster" => ("empties the environment", "set LD_PRELOAD in /etc/postgresql/VERSION/CLUSTER/environment"),
        "systemctl" | "service" => {
            ("asks the service manager", "give the unit the output of 'tollfree env --systemd UNIT'")
        }
        "docker" | "podman" => (
            "gives a container an environment of its own",
            "mount tollfree, and put 'tollfree run --' before the container's command",
        ),
        _ => return None,
    };
    Some(Cause::IndirectStart.seen(format!("{name} {how}, so what it starts is not launched")).with_fix(fix))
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

/// Why a process that was launched has neither the library nor the image, as far as its file shows.
pub fn why_left_out(path: &Path, was_launched: bool) -> Option<Finding> {
    let linkage = Target::new(&c_string(path).ok()?).linkage().ok()?;
    let refusal =
        || Cause::Ptrace.seen(format!("{} has no glibc to preload into, and could not be traced", name(path)));
    let by_tracer = || (was_launched && needs_tracer(linkage)).then(|| privilege(path).unwrap_or_else(refusal));
    foreign(linkage, path).or_else(by_tracer)
}

fn foreign(linkage: Linkage, path: &Path) -> Option<Finding> {
    (linkage == Linkage::Foreign).then(|| Cause::Foreign.seen(format!("{} is not an x86-64 program", name(path))))
}

fn needs_tracer(linkage: Linkage) -> bool {
    let fits = |loader| delivery::library().is_ok_and(|path| library::fits(path.as_os_str().as_bytes(), loader));
    !matches!(linkage, Linkage::Dynamic { loader, .. } if loader == Loader::Ours || fits(loader))
}

/// Has a tracer attach to this process, as one would before the program's start.
fn tracer_refusal(path: &Path) -> Option<Finding> {
    let attaches = |own: PathBuf| Tracer::start(own.as_os_str().as_bytes()).is_ok();
    let why = match () {
        () if !run::allows_tracer(Filters::current()) => "a seccomp filter here forbids ptrace",
        () if !env::current_exe().is_ok_and(attaches) => "ptrace is refused here",
        () => return None,
    };
    Some(Cause::Ptrace.seen(format!("{} has no glibc to preload into, and {why}", name(path))))
}

/// Searches the file for `syscall` instructions, as its start would.
pub fn unknown_code(path: &Path) -> Option<Finding> {
    let (file, contents) = (File::open(libc::AT_FDCWD, &c_string(path).ok()?).ok()?, fs::read(path).ok()?);
    let (elf, mut found, mut outcome) = (Elf::read(&file).ok()?, Found::default(), Ok(()));
    let bytes = |span: &Span| contents.get(span.offset..)?.get(..span.size);
    let add = |segment| {
        if layout::is_code(&segment) {
            outcome = outcome.and_then(|()| found.add(Some((&file, &elf)), &segment, Calls::All, bytes));
        }
    };
    elf.for_each_segment(add).ok()?;
    #[allow(unsafe_code)]
    // SAFETY: the contents are still there.
    let why = match outcome.map(|()| unsafe { found.hides_calls() }) {
        Ok(false) | Err(Refusal::Tollfree) => return None,
        Ok(true) => "one of its Go packages makes system calls by an instruction of its own",
        Err(Refusal::UnknownCode) => "it has no section headers to tell its code from its data",
        Err(_) => "one of its system calls has no room for a jump",
    };
    Some(Cause::Unpatched.seen(format!("{} cannot be patched: {why}", name(path))))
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
    Some(Cause::Setuid.seen(format!("{} {what}, so nothing may enter it", name(path))))
}

/// A process's program is opened through `/proc`, but named by where that leads.
fn name(path: &Path) -> String {
    let target = fs::read_link(path).ok().filter(|_| path.starts_with("/proc"));
    printable(&target.as_deref().unwrap_or(path).to_string_lossy())
}
