//! The `LD_PRELOAD` list.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// The variable's name.
pub const VARIABLE: &str = "LD_PRELOAD";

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
    let others = inherited.as_bytes().split(|byte| b" :".contains(byte)).filter(|entry| is_foreign(entry));
    let entries: Vec<_> = others.chain(library.map(|path| path.as_os_str().as_bytes())).collect();
    OsString::from_vec(entries.join(&b':'))
}

fn is_foreign(entry: &[u8]) -> bool {
    let name = entry.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    !entry.is_empty() && !matches!(name.strip_prefix(b"libtollfree"), Some([b'.', ..] | [b'-', b'0'..=b'9', ..]))
}
