//! Any dump from `sock_diag`, as the operator's commands read it. It cannot list more sockets than it has room for.

#![no_main]

#[allow(dead_code, reason = "the command's own file is compiled in, to reach what it keeps private")]
#[path = "../../crates/cli/src/inspect/diag.rs"]
mod diag;

use tollfree_fuzz::with_replies;

libfuzzer_sys::fuzz_target!(|bodies: Vec<&[u8]>| {
    const SOCK_DIAG_BY_FAMILY: u32 = 20;
    // The last stands as it is, with whatever header.
    let Some((last, bodies)) = bodies.split_last() else { return };
    let mut dump = Vec::new();
    for body in bodies {
        dump.extend([16 + body.len() as u32, SOCK_DIAG_BY_FAMILY, 0, 0].map(u32::to_ne_bytes).as_flattened());
        dump.extend(*body);
        dump.resize(dump.len().next_multiple_of(4), 0);
    }
    dump.extend(*last);
    let diag = || with_replies(|| diag::Diag::open(std::process::id()).unwrap(), &[&dump]);
    assert!(diag().0.all_tcp().map_or(0, |sockets| sockets.len()) <= dump.len() / 88);
    assert!(diag().0.unix().map_or(0, |sockets| sockets.len()) <= dump.len() / 48);
});
