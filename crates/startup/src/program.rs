//! What the kernel will start when it is asked to execute a file. The file is read, never run.

#![allow(unsafe_code)] // It takes `exec`'s path as a bare pointer, and reads the running loader's headers in memory.

use core::ffi::{CStr, c_char, c_int};
use core::marker::PhantomData;
use core::slice;

use rustix::io::{Errno, Result};
use tollfree_sys::text;

use crate::arch;
use crate::elf::{self, Elf};
use crate::file::{self, File};

/// The kernel follows no more `#!` lines than this.
pub const MOST_SCRIPTS: usize = 5;
/// The kernel reads this much of a file to tell its format.
pub const HEAD: usize = 256;
/// Where `execvp` looks if `PATH` is not set.
pub const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";

/// How an ELF program gets its libc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linkage {
    /// From a loader that may be able to load the library.
    Dynamic {
        /// Which one.
        loader: Loader,
        /// Whether it uses AddressSanitizer's shared runtime, which insists on being loaded first.
        asan: bool,
    },
    /// The program is for another machine, or has 32 bits.
    Foreign,
    /// A Go program that has a loader but no cgo. It makes its own threads, which glibc's code could not run on.
    Go,
    /// The program has no loader.
    Static,
    /// From musl's loader, which ends the program rather than run it without a preloaded library.
    Musl,
}

/// A dynamic loader. glibc's works only with the libc of its own build, so its version is libc's too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loader {
    /// The one that loaded the library into this process.
    Ours,
    /// Another of glibc, version 2.N.
    Glibc(u32),
    /// One that does not state its version, as glibc's did not before 2.33.
    Unknown,
}

/// What one file holds.
pub enum Format<'a> {
    /// An ELF program.
    Elf(Linkage),
    /// A script: the rest of its `#!` line.
    Script(&'a [u8]),
    /// Text with no `#!` line. The kernel refuses it, and `execvp` then gives it to the shell.
    Text,
    /// Anything else, which may have a handler in `binfmt_misc`.
    Other,
}

/// The file that an `exec` names.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    folder: c_int,
    path: *const c_char,
    flags: c_int,
    /// The interpreter of a text that names none.
    shell: Option<&'static [u8]>,
    borrowed: PhantomData<&'a CStr>,
}

impl<'a> Target<'a> {
    /// The file at a path.
    pub fn new(path: &'a CStr) -> Self {
        Self { folder: libc::AT_FDCWD, path: path.as_ptr(), flags: 0, shell: None, borrowed: PhantomData }
    }

    /// The file that these arguments of `execveat` name.
    ///
    /// # Safety
    ///
    /// `path` may be a bad pointer. If it is a string, it must not change during `'a`.
    pub unsafe fn at(folder: c_int, path: *const c_char, flags: c_int) -> Self {
        let flags = flags & (libc::AT_EMPTY_PATH | libc::AT_SYMLINK_NOFOLLOW);
        Self { folder, path, flags, shell: None, borrowed: PhantomData }
    }

    /// The same file as `execvp` takes it, which gives plain text to the shell.
    pub fn or_shell(self) -> Self {
        Self { shell: Some(b"/bin/sh"), ..self }
    }

    /// Says what this one file holds. `head` receives its first bytes.
    pub fn format(self, head: &mut [u8; HEAD]) -> Result<Format<'_>> {
        let file = self.open()?;
        let format = file.read(0, head).and_then(|head| match head {
            [0x7f, b'E', b'L', b'F', ..] => linkage(&file, head).map(Format::Elf),
            [b'#', b'!', line @ ..] => {
                Ok(Format::Script(line.split(|byte| b"\n\0".contains(byte)).next().unwrap_or(line)))
            }
            _ if head.contains(&0) => Ok(Format::Other),
            _ => Ok(Format::Text),
        });
        // Other programs' files are spared that call, which a filter that no wrapper saw may forbid.
        if !matches!(format, Ok(Format::Elf(_))) || self.is_running() {
            file.close_unless_locked();
        }
        format
    }

    /// The linkage of the program that `execve` would start, following `#!` lines.
    ///
    /// `NOENT` means that the `exec` will fail too. After any other error, nothing is known.
    pub fn linkage(self) -> Result<Linkage> {
        self.follow(|_| ())
    }

    /// Whether this file, or its interpreter, may start with other rights than its caller's. The loader would then ignore
    /// `LD_PRELOAD`, and a tracer would cost it those rights.
    pub fn is_privileged(self) -> bool {
        use rustix::process::{getegid, geteuid, getgid, getuid};
        let has_capabilities = |file: File| rustix::fs::fgetxattr(&file, c"security.capability", &mut [0u8; 0]).is_ok();
        let is_set_id = |status: libc::stat| status.st_mode & (libc::S_ISUID | libc::S_ISGID) != 0;
        let mut is_privileged = (getuid(), getgid()) != (geteuid(), getegid());
        let judge = |it: Target<'_>| {
            is_privileged |= file::status(it.folder, it.path, it.flags).ok().is_none_or(is_set_id)
                || (!getuid().is_root() && it.open().ok().is_none_or(has_capabilities));
        };
        self.follow(judge).is_err() || is_privileged
    }

    /// Its path, if that alone names it. The kernel must have read it already, as for [`linkage`](Self::linkage).
    pub(crate) fn path(self) -> Option<&'a CStr> {
        // SAFETY: it is a string, and does not change during `'a`.
        (self.folder == libc::AT_FDCWD && self.flags == 0).then(|| unsafe { CStr::from_ptr(self.path) })
    }

    /// Whether there is no such file, as for each wrong guess of a search through `PATH`.
    pub fn is_missing(self) -> bool {
        file::status(self.folder, self.path, self.flags).is_err_and(|error| error == Errno::NOENT)
    }

    /// Shows `visit` this file and each interpreter.
    fn follow(self, mut visit: impl FnMut(Target<'_>)) -> Result<Linkage> {
        let mut shell = self.shell;
        visit(self);
        let (mut head, mut path) = ([0; HEAD], [0; HEAD]);
        let mut format = self.format(&mut head)?;
        for _ in 0..MOST_SCRIPTS {
            let interpreter = match (format, shell.take()) {
                (Format::Elf(linkage), _) => return Ok(linkage),
                (Format::Script(line), _) => words(line).next().ok_or(Errno::NOEXEC)?,
                (Format::Text, Some(shell)) => shell,
                _ => return Err(Errno::NOEXEC),
            };
            let next = Target::new(file::join(&mut path, &[interpreter])?);
            visit(next);
            format = next.format(&mut head)?;
        }
        if let Format::Elf(linkage) = format { Ok(linkage) } else { Err(Errno::LOOP) }
    }

    fn is_running(self) -> bool {
        let identity = |it: Target<'_>| file::status(it.folder, it.path, it.flags).map(|it| (it.st_dev, it.st_ino));
        identity(self) == identity(Target::new(c"/proc/self/exe"))
    }

    fn open(self) -> Result<File> {
        // Opening a device or a FIFO has effects of its own, and `exec` refuses both.
        if file::status(self.folder, self.path, self.flags)?.st_mode & libc::S_IFMT != libc::S_IFREG {
            return Err(Errno::ACCESS);
        }
        // SAFETY: the kernel has just read a string there, unless the pointer is null.
        let path = if self.path.is_null() { c"" } else { unsafe { CStr::from_ptr(self.path) } };
        if !path.is_empty() {
            return File::open(self.folder, path);
        }
        // The descriptor itself may be one of `O_PATH`, which cannot be read.
        let mut link = [0; 48];
        let link = text::format(&mut link, format_args!("/proc/thread-self/fd/{}\0", self.folder));
        File::open(libc::AT_FDCWD, CStr::from_bytes_with_nul(link).map_err(|_| Errno::INVAL)?).map_err(|_| Errno::BADF)
    }
}

/// Whether this process's own file passes a test.
pub fn own_file_is(test: impl FnOnce(&Elf<'_>) -> bool) -> bool {
    let Ok(file) = File::open(libc::AT_FDCWD, c"/proc/self/exe") else { return false };
    let passes = Elf::read(&file).is_ok_and(|elf| test(&elf));
    file.close_unless_locked();
    passes
}

/// The words of a `#!` line. The first is the interpreter.
pub fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty())
}

/// Shows `take` the file that `execvp` would start with this value of `PATH`, and its linkage.
pub fn search<T>(name: &CStr, folders: Option<&[u8]>, take: impl Fn(&CStr, Result<Linkage>) -> T) -> Result<T> {
    // `execvp` also goes on to the next folder if a file's interpreter is missing.
    let judge = |path: &CStr| Some(Target::new(path).or_shell().linkage()).filter(|found| *found != Err(Errno::NOENT));
    find(name, folders, |path| judge(path).map(|linkage| take(path, linkage)))
}

/// Shows `take` each file that `execvp` would try for `name`, until it takes one.
#[inline(never)]
pub fn find<T>(name: &CStr, folders: Option<&[u8]>, mut take: impl FnMut(&CStr) -> Option<T>) -> Result<T> {
    if name.to_bytes().contains(&b'/') {
        return take(name).ok_or(Errno::NOENT);
    }
    let mut buffer = [0; 1024];
    for folder in folders.unwrap_or(DEFAULT_PATH).split(|&byte| byte == b':') {
        let path = file::join(&mut buffer, &[if folder.is_empty() { b"." } else { folder }, b"/", name.to_bytes()])?;
        let is_file = |status: libc::stat| status.st_mode & libc::S_IFMT == libc::S_IFREG;
        if arch::access(path, libc::X_OK).is_ok()
            && file::status(libc::AT_FDCWD, path.as_ptr(), 0).is_ok_and(is_file)
            && let Some(taken) = take(path)
        {
            return Ok(taken);
        }
    }
    Err(Errno::NOENT)
}

fn linkage(file: &File, head: &[u8]) -> Result<Linkage> {
    let Some(elf) = Elf::new(file, head)? else { return Ok(Linkage::Foreign) };
    let loader = match elf.interpreter(&mut [0; 512])? {
        Some(path) if path.to_bytes().windows(7).any(|part| part == b"ld-musl") => {
            return arch::access(path, libc::X_OK).map(|()| Linkage::Musl);
        }
        Some(path) => identify(&Target::new(path).open()?)?,
        // A bundle may run its loader as the program.
        None if elf.has_soname()? => identify(file)?,
        None => return Ok(Linkage::Static),
    };
    if elf.section(c".go.buildinfo").is_some() && !elf.mentions(b"pthread_create\0") {
        return Ok(Linkage::Go);
    }
    Ok(Linkage::Dynamic { loader, asan: elf.starts_with_asan()? })
}

fn identify(loader: &File) -> Result<Loader> {
    if is_running(loader)? {
        return Ok(Loader::Ours);
    }
    // This is from the text that `ld.so --version` prints. No loader is near this size.
    let Some(offset) = loader.find(0..4 << 20, b" release version ")? else { return Ok(Loader::Unknown) };
    Ok(elf::minor_version(loader.read(offset, &mut [0; 8])?).map_or(Loader::Unknown, Loader::Glibc))
}

/// Whether a file is the loader of this process. Its path says nothing after a `chroot` or an upgrade, so this compares
/// the first bytes, which hold the size of each segment and the build id.
#[inline(never)]
fn is_running(loader: &File) -> Result<bool> {
    const COMPARED: usize = 1024;
    // SAFETY: `getauxval` only reads. The kernel always supplies this entry, so `errno` is left alone.
    let base = if cfg!(freestanding) { 0 } else { unsafe { libc::getauxval(libc::AT_BASE) } } as *const u8;
    if base.is_null() {
        return Ok(false);
    }
    // SAFETY: the loader's first page is mapped there for good, read-only.
    Ok(loader.read(0, &mut [0; COMPARED])? == unsafe { slice::from_raw_parts(base, COMPARED) })
}
