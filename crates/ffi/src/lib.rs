//! `libtollfree.so`: the library that `tollfree run` preloads, and that C programs link. It holds libc's wrappers and
//! the functions of `include/tollfree.h`, which documents them. Its exports are pinned in `exports.txt`.
//!
//! Most processes that load it never call those functions. So this crate has no constructor, and nothing in it runs or
//! allocates before a call.
//!
//! Every `unsafe` operation here rests on one contract, so it is stated once: each pointer from C is null, or valid as
//! the header requires. Where Rust has a type with that meaning, such as `Option<&T>`, the argument has that type.

#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

use tollfree_preload::{
    posix_spawn, posix_spawnp, pthread_cond_broadcast, pthread_cond_destroy, pthread_cond_init, pthread_cond_signal,
    pthread_cond_timedwait, pthread_cond_wait,
};

/// Exports functions under their own names, with the versions that `versions.map` gives.
/// Each must have the signature that its header declares.
macro_rules! export {
    ($($name:ident),* $(,)?) => {
        $(tollfree_sys::jump_symbol!(unsafe stringify!($name) => $name);)*
    };
}

export!(posix_spawn, posix_spawnp);
export!(pthread_cond_wait, pthread_cond_timedwait, pthread_cond_signal, pthread_cond_broadcast);
export!(pthread_cond_init, pthread_cond_destroy);

// The image, which a tracer maps from this library's file. The section is not loaded, so that `mlockall` does not count it.
// The flag `R` keeps the linker from dropping it.
std::arch::global_asm!(
    concat!(r#".pushsection .tollfree_embedded, "R"; .balign 4096; .incbin "#, env!("QUOTED_IMAGE"), "; .popsection"),
    options(raw)
);

mod arguments;
mod batch;
mod channel;
mod failure;
mod fiber;
mod files;
mod group;
mod import;
mod job;
mod local;
mod locks;
mod outcome;
mod policy;
mod progress;
mod redirect;
mod region;
mod rpc;
mod select;
mod settings;
// Only the shared library is linked with the names that this wraps.
#[cfg(not(test))]
mod unwinder;
mod waits;
mod work;
