//! Puts `libtollfree.so` where the loader can read it.
//!
//! The command carries the library inside itself. It uses an identical installed copy if there is one, and otherwise
//! keeps a copy in a folder of the user's own. Places that every user can read come first, because `LD_PRELOAD` outlives
//! a change of user.

mod copy;
mod trust;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, io};

pub use self::copy::draft;
use self::trust::Audience;

/// The contents of `libtollfree.so`.
pub const LIBRARY: &[u8] = include_bytes!(env!("EMBEDDED_LIBRARY"));
const VERSIONED_NAME: &str =
    concat!("libtollfree-", env!("CARGO_PKG_VERSION"), "-", env!("EMBEDDED_LIBRARY_HASH"), ".so");

/// The path of a copy of the library that is fit for `LD_PRELOAD`.
pub fn library() -> io::Result<PathBuf> {
    deliver(Audience::Everyone).or_else(|_| deliver(Audience::ThisUser))
}

/// The path of an installed copy that every user can load, for a setting that outlasts temporary folders.
pub fn installed_library() -> io::Result<PathBuf> {
    let mut refusals = String::new();
    for path in installed_paths().filter(|path| path.exists()) {
        match fit_for_everyone(&path) {
            Ok(path) => return Ok(path),
            Err(error) => _ = write!(refusals, "\n  {}: {error}", path.display()),
        }
    }
    Err(io::Error::other(format!(
        "found no installed libtollfree.so that a service can load{refusals}\nRun `tollfree install` as root first."
    )))
}

/// Resolves the path of a copy that every user can load, or says why it is unfit.
pub fn fit_for_everyone(path: &Path) -> io::Result<PathBuf> {
    let path = trust::resolve(path, Audience::Everyone)?;
    if copy::holds(&path, LIBRARY) { Ok(path) } else { Err(io::Error::other("it is from another build")) }
}

fn deliver(audience: Audience) -> io::Result<PathBuf> {
    if let Some(path) = installed_paths().find_map(|path| identical_copy(&path, audience)) {
        return Ok(path);
    }
    let mut refusals = String::new();
    for parent in parent_folders() {
        match own_copy(&parent, audience) {
            Ok(path) => return Ok(path),
            Err(error) => _ = write!(refusals, "\n  {}: {error}", parent.display()),
        }
    }
    Err(io::Error::other(format!(
        "found no place for libtollfree.so:{refusals}\nSet TMPDIR to a folder that you can write and others cannot."
    )))
}

fn installed_paths() -> impl Iterator<Item = PathBuf> {
    let own_folder = env::current_exe().ok().and_then(|command| Some(command.parent()?.to_owned()));
    let nearby = own_folder.into_iter().flat_map(|folder| [folder.join("../lib"), folder]);
    nearby.chain(["/usr/local/lib", "/usr/lib"].map(PathBuf::from)).map(|folder| folder.join("libtollfree.so"))
}

fn parent_folders() -> Vec<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let mut folders: Vec<_> = cache.into_iter().chain(absolute("TMPDIR")).collect();
    folders.extend(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from));
    folders.dedup();
    folders
}

fn identical_copy(path: &Path, audience: Audience) -> Option<PathBuf> {
    trust::resolve(path, audience).ok().filter(|path| copy::holds(path, LIBRARY))
}

fn own_copy(parent: &Path, audience: Audience) -> io::Result<PathBuf> {
    let path = copy::own_folder(&trust::resolve(parent, audience)?)?.join(VERSIONED_NAME);
    let usable = || identical_copy(&path, audience).filter(|resolved| *resolved == path);
    if let Some(path) = usable() {
        return Ok(path);
    }
    copy::write(&path, LIBRARY)?;
    usable().ok_or_else(|| io::Error::other("the copy did not keep its contents, owner or mode"))
}
