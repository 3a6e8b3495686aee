//! Opens names inside a folder, and never outside it.
//!
//! No path is checked and then opened, so swapping a folder for a link at the right moment gains nothing. Either the
//! kernel confines the whole lookup (`openat2`), or each step is taken from a descriptor and follows no link.
//!
//! Opening a FIFO or a device acts on it: a writer that waits for a reader would go on, and lose its bytes. So a name's type is
//! looked at first. The caller checks it again on what was opened.
//!
//! Dot files count as outside, unless they are allowed. That holds for the names in a link's target too.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, fstat, open, openat, openat2, readlinkat, statat,
};
use rustix::io::Errno;

use super::Reach;

/// As many as the kernel follows in one lookup.
const MAX_LINKS: usize = 40;
const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
/// Without `NONBLOCK`, opening a FIFO would wait for a writer.
const FILE: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

pub struct Root {
    /// The path is looked up each time, because a site is often replaced whole, by a rename or a new link.
    path: PathBuf,
    pub allows_dotfiles: bool,
}

impl Root {
    pub fn new(folder: &Path) -> io::Result<Self> {
        // The dot makes the kernel check the right to search the folder.
        open(folder, FOLDER, Mode::empty()).and_then(|folder| openat(folder, ".", FOLDER, Mode::empty()))?;
        Ok(Self { path: path::absolute(folder)?, allows_dotfiles: false })
    }

    /// A path for `name` that is not confined, and so is never to be opened.
    pub fn path_of(&self, name: &Path) -> PathBuf {
        self.path.join(name)
    }

    /// What lies outside is not found. With `Reach::Memory`, no other error is final.
    pub fn open(&self, name: &Path, reach: Reach) -> io::Result<File> {
        if name.iter().any(|step| self.hides(step)) {
            return Err(ErrorKind::NotFound.into());
        }
        if reach == Reach::Disk {
            return self.walk(name).map(File::from);
        }
        // `CACHED` came with Linux 5.12. On older kernels, and where a sandbox refuses `openat2`, all go the other way.
        let root = openat2(CWD, &self.path, FOLDER, Mode::empty(), ResolveFlags::CACHED)?;
        // The kernel would follow a link to a dot file, so links are left to the walk.
        let links = if self.allows_dotfiles { ResolveFlags::NO_MAGICLINKS } else { ResolveFlags::NO_SYMLINKS };
        let confined = ResolveFlags::CACHED | ResolveFlags::BENEATH | links;
        refuse_special(fstat(openat2(&root, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), confined)?)?)?;
        Ok(openat2(root, name, FILE, Mode::empty(), confined)?.into())
    }

    /// Unlike the kernel's confined lookup, this can follow an absolute link to a place inside the folder.
    fn walk(&self, name: &Path) -> io::Result<OwnedFd> {
        let root = open(&self.path, FOLDER, Mode::empty())?;
        let (mut entered, mut ahead, mut links) = (Vec::new(), steps(name).collect::<Vec<_>>(), 0);
        while let Some(step) = ahead.pop() {
            if step == ".." {
                entered.pop().ok_or(ErrorKind::NotFound)?;
                continue;
            }
            // Kubernetes lays out a volume with links into `..data`. A request cannot name that folder itself.
            if self.hides(&step) && !step.as_bytes().starts_with(b"..") {
                return Err(ErrorKind::NotFound.into());
            }
            let here = entered.last().unwrap_or(&root);
            if ahead.is_empty() {
                refuse_special(statat(here, &step, AtFlags::SYMLINK_NOFOLLOW)?)?;
            }
            let flags = if ahead.is_empty() { FILE } else { FOLDER };
            match openat(here, &step, flags | OFlags::NOFOLLOW, Mode::empty()) {
                Ok(file) if ahead.is_empty() => return Ok(file),
                Ok(folder) => entered.push(folder),
                Err(error @ (Errno::LOOP | Errno::NOTDIR)) if links < MAX_LINKS => {
                    let target = readlinkat(here, &step, Vec::new()).map_err(|_| error)?;
                    let mut target = Path::new(OsStr::from_bytes(target.as_bytes()));
                    if target.is_absolute() {
                        target = self.relative(target)?;
                        entered.clear();
                    }
                    ahead.extend(steps(target));
                    links += 1;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(entered.pop().unwrap_or(root))
    }

    /// RFC 8615 reserves `.well-known` for things that are meant to be fetched.
    fn hides(&self, step: &OsStr) -> bool {
        !self.allows_dotfiles && step.as_bytes().starts_with(b".") && step != ".well-known"
    }

    fn relative<'a>(&self, target: &'a Path) -> io::Result<&'a Path> {
        let inside =
            target.strip_prefix(&self.path).ok().or_else(|| target.strip_prefix(self.path.canonicalize().ok()?).ok());
        inside.ok_or(ErrorKind::NotFound.into())
    }
}

fn refuse_special(status: Stat) -> io::Result<()> {
    match FileType::from_raw_mode(status.st_mode) {
        FileType::RegularFile | FileType::Directory | FileType::Symlink => Ok(()),
        _ => Err(ErrorKind::NotFound.into()),
    }
}

/// The parts of a relative path, last first.
fn steps(path: &Path) -> impl Iterator<Item = OsString> {
    path.iter().rev().filter(|&step| step != "." && step != "/").map(OsStr::to_owned)
}
