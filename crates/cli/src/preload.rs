//! The `LD_PRELOAD` list that the command sets.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

pub use tollfree_startup::preload::VARIABLE;
use tollfree_startup::preload::{entries, is_ours};

/// Whether the loader would read this path as written. It splits at spaces and colons, expands `$LIB` and the like,
/// and has no escapes.
pub fn can_express(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
}

/// The inherited list with `library` in place of any build of tollfree, since two would each wrap the other.
///
/// Ours goes last: it stands in for the kernel, so other wrappers must see a call first.
pub fn list_with(library: Option<&Path>) -> OsString {
    let inherited = env::var_os(VARIABLE).unwrap_or_default();
    let others = entries(inherited.as_bytes()).filter(|entry| !is_ours(entry));
    let entries: Vec<_> = others.chain(library.map(|path| path.as_os_str().as_bytes())).collect();
    OsString::from_vec(entries.join(&b':'))
}
