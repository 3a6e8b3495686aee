//! The user's own copy of the library: its folder, writing it and comparing it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::process::{Resource, geteuid, getrlimit};
use tempfile::NamedTempFile;
use tollfree_startup::library::FOLDER_PREFIX;

use super::trust;

const FOLDER_MODE: u32 = 0o755;
/// The sticky bit asks cleaners of temporary folders to leave the file: a server may need it for an exec months later.
const FILE_MODE: u32 = 0o1444;

/// Finds or makes a folder in `parent` that only this user can change.
///
/// Anyone can take a name in `/tmp` first. Names are tried in a fixed order, so every launch ends at the same one.
pub(super) fn own_folder(parent: &Path) -> io::Result<PathBuf> {
    let user = geteuid().as_raw();
    let mut folder = parent.join(format!("{FOLDER_PREFIX}{user}"));
    for taken in 1_u64.. {
        let created = match DirBuilder::new().mode(FOLDER_MODE).create(&folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            outcome => outcome.is_ok(),
        };
        let entry = fs::symlink_metadata(&folder)?;
        if entry.is_dir() && entry.uid() == user && !trust::lets_others_write(&entry) {
            if entry.mode() & FOLDER_MODE != FOLDER_MODE {
                fs::set_permissions(&folder, Permissions::from_mode(FOLDER_MODE))?;
            }
            break;
        }
        if created {
            let _ = fs::remove_dir(&folder);
            return Err(io::Error::other("its file system does not keep owners and modes"));
        }
        folder = parent.join(format!("{FOLDER_PREFIX}{user}-{taken}"));
    }
    Ok(folder)
}

/// Makes `path` name a whole new file in one step. A process that has mapped an earlier file keeps it unchanged.
pub(super) fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    // No fsync: each launch compares the contents, and replaces a copy that a crash cut short.
    draft(path, contents, FILE_MODE)?.persist(path)?;
    Ok(())
}

/// Writes a file beside `path`, ready to be renamed over it.
pub fn draft(path: &Path, contents: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    // Writing past this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < contents.len() as u64) {
        return Err(io::Error::other("the file size limit (ulimit -f) is below the file's size"));
    }
    let mut file = NamedTempFile::new_in(path.parent().ok_or(ErrorKind::InvalidInput)?)?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    Ok(file)
}

/// Whether `path` is a regular file with exactly these contents.
pub(super) fn holds(path: &Path, contents: &[u8]) -> bool {
    let mut buffer = [0; 1 << 15];
    fs::metadata(path).is_ok_and(|entry| entry.is_file() && entry.len() == contents.len() as u64)
        && File::open(path).is_ok_and(|mut file| {
            contents.chunks(buffer.len()).all(|expected| {
                let found = &mut buffer[..expected.len()];
                file.read_exact(found).is_ok() && found == expected
            })
        })
}
