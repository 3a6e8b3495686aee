//! Puts `libtollfree.so` where the loader can read it.
//!
//! The command carries the library inside itself. It uses an identical installed copy if there is one, and otherwise
//! keeps a copy in a folder of the user's own. Places that every user can read come first, because `LD_PRELOAD` outlives
//! a change of user.

mod copy;
mod trust;

use std::fmt::Write;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, io};

pub use self::copy::draft;
use self::trust::Audience;

tollfree_startup::embed! {
    /// The contents of `libtollfree.so`. A tracer can map the image from here too.
    pub LIBRARY = env!("EMBEDDED_LIBRARY")
}

const VERSIONED_NAME: &str =
    concat!("libtollfree-", env!("CARGO_PKG_VERSION"), "-", env!("EMBEDDED_LIBRARY_HASH"), ".so");

/// The path of a copy of the library that is fit for `LD_PRELOAD`. It may lie in a temporary folder, so its owner must be
/// checked before each `exec`, as the library does.
pub fn library() -> io::Result<PathBuf> {
    let mut parents: Vec<_> = cache_folder().into_iter().chain(absolute_path("TMPDIR")).collect();
    parents.extend(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from));
    parents.dedup();
    deliver(&parents, "Set TMPDIR to a folder that you can write and others cannot.")
}

/// As [`library`], but not in a shared folder, where another user could take the copy's name once it has been removed.
pub fn lasting_library() -> io::Result<PathBuf> {
    // A new account has no cache folder yet. If it cannot be made, it is refused below with the reason.
    let cache = cache_folder().inspect(|folder| _ = DirBuilder::new().mode(0o700).create(folder));
    let mut parents: Vec<_> =
        [cache, Some("/var/cache".into()), absolute_path("XDG_RUNTIME_DIR")].into_iter().flatten().collect();
    parents.retain(|parent| !parent.metadata().is_ok_and(|folder| trust::lets_others_write(&folder)));
    deliver(&parents, "Run `tollfree install`, or set XDG_CACHE_HOME to a folder that you can write and others cannot.")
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

/// Finds an installed copy, or keeps one under the first of `parents` that is fit.
fn deliver(parents: &[PathBuf], advice: &str) -> io::Result<PathBuf> {
    let mut refusals = String::new();
    for audience in [Audience::Everyone, Audience::ThisUser] {
        if let Some(path) = installed_paths().find_map(|path| identical_copy(&path, audience)) {
            return Ok(path);
        }
        refusals.clear();
        for parent in parents {
            match own_copy(parent, audience) {
                Ok(path) => return Ok(path),
                Err(error) => _ = write!(refusals, "\n  {}: {error}", parent.display()),
            }
        }
    }
    Err(io::Error::other(format!("found no place for libtollfree.so:{refusals}\n{advice}")))
}

fn installed_paths() -> impl Iterator<Item = PathBuf> {
    let own_folder = env::current_exe().ok().and_then(|command| Some(command.parent()?.to_owned()));
    let nearby = own_folder.into_iter().flat_map(|folder| [folder.join("../lib"), folder]);
    nearby.chain(["/usr/local/lib", "/usr/lib"].map(PathBuf::from)).map(|folder| folder.join("libtollfree.so"))
}

fn cache_folder() -> Option<PathBuf> {
    absolute_path("XDG_CACHE_HOME").or_else(|| Some(absolute_path("HOME")?.join(".cache")))
}

fn absolute_path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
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
