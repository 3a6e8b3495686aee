//! What a user id from the kernel proves.

use crate::text::read_text;

/// Every user that this namespace cannot name shows as the overflow id, so that id proves nothing unless all are named.
pub fn is_unmapped(uid: u32) -> bool {
    let mut text = [0; 128];
    let overflow = read_text(c"/proc/sys/kernel/overflowuid", &mut text).and_then(|id| id.trim().parse().ok());
    uid == overflow.unwrap_or(65534)
        && read_text(c"/proc/self/uid_map", &mut text)
            .is_none_or(|map| map.split_ascii_whitespace().nth(2) != Some("4294967295"))
}
