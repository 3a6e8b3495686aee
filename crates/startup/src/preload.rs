//! The `LD_PRELOAD` list.

/// The variable's name.
pub const VARIABLE: &str = "LD_PRELOAD";

/// The entries of a list. The loader splits it at spaces and colons, and has no escapes.
pub fn entries(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|byte| b" :".contains(byte)).filter(|entry| !entry.is_empty())
}

/// Whether an entry names some build of tollfree's library.
pub fn is_ours(entry: &[u8]) -> bool {
    let name = entry.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    matches!(name.strip_prefix(b"libtollfree"), Some([b'.', ..] | [b'-', b'0'..=b'9', ..]))
}

/// The first entry of a list that does.
pub fn first_of_ours(list: &[u8]) -> Option<&[u8]> {
    entries(list).find(|entry| is_ours(entry))
}
