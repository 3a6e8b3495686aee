//! The declarations of the shim's C files.

use std::ffi::{c_char, c_int, c_void};

/// The most completions that one call takes.
pub const BATCH: usize = 16;
pub const REQUESTED: c_int = 0;
pub const CONNECTED: c_int = 1;
pub const CACHES_REGISTRATIONS: c_int = libc::EKEYREJECTED;
pub const HAS_CONNECTIONS: c_int = libc::EPROTOTYPE;

pub type Object = *mut c_void;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Traits {
    pub inject: u64,
    pub descriptors: [c_int; 2],
}

/// The end of a receive, a send, a read or a write.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Completion {
    pub token: u64,
    pub length: u64,
    pub error: c_int,
}

#[repr(C)]
pub struct Event {
    pub kind: c_int,
    pub error: c_int,
    pub subject: Object,
}

unsafe extern "C" {
    pub fn tollfree_shim_load() -> *const c_char;
    pub fn tollfree_shim_explain(error: c_int) -> *const c_char;
    pub fn tollfree_shim_close(object: Object);
    pub fn tollfree_shim_retire(endpoint: Object);
    pub fn tollfree_shim_open(
        host: *const c_char,
        port: *const c_char,
        listens: c_int,
        opened: &mut Object,
        traits: &mut Traits,
    ) -> c_int;
    pub fn tollfree_shim_provider(domain: Object) -> *const c_char;
    pub fn tollfree_shim_address(
        domain: Object,
        endpoint: Object,
        far: c_int,
        to: *mut libc::sockaddr_storage,
    ) -> c_int;
    pub fn tollfree_shim_connect(domain: Object, host: *const c_char, port: *const c_char, made: &mut Object) -> c_int;
    pub fn tollfree_shim_answer(domain: Object, request: Object, made: Option<&mut Object>) -> c_int;
    pub fn tollfree_shim_register(
        domain: Object,
        start: *mut u8,
        size: usize,
        rights: c_int,
        address: &mut u64,
        key: &mut u64,
        region: &mut Object,
        descriptor: &mut Object,
    ) -> c_int;
    pub fn tollfree_shim_receive(endpoint: Object, at: *mut u8, size: usize, descriptor: Object, token: u64) -> c_int;
    pub fn tollfree_shim_inject(endpoint: Object, at: *const u8, size: usize) -> c_int;
    pub fn tollfree_shim_send(endpoint: Object, at: *mut u8, size: usize, descriptor: Object, token: u64) -> c_int;
    pub fn tollfree_shim_move(
        endpoint: Object,
        at: *mut u8,
        size: usize,
        descriptor: Object,
        token: u64,
        writes: c_int,
        address: u64,
        key: u64,
    ) -> c_int;
    pub fn tollfree_shim_complete(domain: Object, taken: &mut [Completion; BATCH]) -> c_int;
    pub fn tollfree_shim_event(domain: Object, taken: &mut Event) -> c_int;
    pub fn tollfree_shim_signal(domain: Object);
    pub fn tollfree_shim_may_sleep(domain: Object) -> c_int;

    pub fn tollfree_shim_datagrams(
        provider: *const c_char,
        host: *const c_char,
        is_local: c_int,
        opened: &mut Object,
    ) -> c_int;
    pub fn tollfree_shim_port_open(
        domain: Object,
        connection: Object,
        opened: &mut Object,
        name: *mut u8,
        size: &mut usize,
    ) -> c_int;
    pub fn tollfree_shim_port_close(port: Object);
    pub fn tollfree_shim_port_aim(port: Object, name: *const u8) -> c_int;
    pub fn tollfree_shim_port_receive(
        port: Object,
        at: *mut u8,
        size: usize,
        descriptor: Object,
        token: u64,
        tag: u64,
    ) -> c_int;
    pub fn tollfree_shim_port_send(
        port: Object,
        at: *mut u8,
        size: usize,
        descriptor: Object,
        token: u64,
        tag: u64,
    ) -> c_int;
    pub fn tollfree_shim_port_move(
        port: Object,
        at: *mut u8,
        size: usize,
        descriptor: Object,
        token: u64,
        writes: c_int,
        address: u64,
        key: u64,
    ) -> c_int;
    pub fn tollfree_shim_port_complete(port: Object, taken: &mut [Completion; BATCH]) -> c_int;
}
