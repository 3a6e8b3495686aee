//! What every front end does at a program's start.

use core::ffi::CStr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;
use core::{mem, slice};

use tollfree_observe::{Unpatched, own};
use tollfree_shm::mapping::Mapping;
use tollfree_socket::settings::Settings;
use tollfree_sys::{fd, text};

/// Reads the settings through `get`. After a mistake in one, it says so on standard error and the process is switched off.
pub fn read_settings(get: impl Fn(&'static CStr) -> Option<&'static [u8]>) -> Settings<'static> {
    let settings = Settings::from_variables(|name| get(name).map(keep)).unwrap_or_else(|invalid| {
        let mut line = [0; 512];
        let line = text::format(&mut line, format_args!("tollfree: off in this process: {invalid}\n"));
        // SAFETY: any code may write to standard error.
        let _ = rustix::io::write(unsafe { fd::borrow(libc::STDERR_FILENO) }, line);
        Settings::OFF
    });
    own::set_initial_spin(settings.spin);
    settings
}

/// A copy of a variable's value, since programs overwrite their environment to set their title.
pub(crate) fn keep(value: &'static [u8]) -> &'static [u8] {
    // Room for the usual few, which spares each start a mapping. Relaxed: each caller gets a part of its own.
    static mut ROOM: [u8; 512] = [0; 512];
    static USED: AtomicUsize = AtomicUsize::new(0);
    let start = USED.fetch_add(value.len(), Relaxed);
    let copy = match start + value.len() <= 512 {
        true => (&raw mut ROOM).cast::<u8>().wrapping_add(start),
        false => match Mapping::private(value.len()) {
            Ok(mapping) => mem::ManuallyDrop::new(mapping).as_ptr(),
            Err(_) => return value,
        },
    };
    // SAFETY: the copy has that many bytes, is nobody else's, and is never unmapped.
    unsafe {
        copy.copy_from_nonoverlapping(value.as_ptr(), value.len());
        slice::from_raw_parts(copy, value.len())
    }
}

/// Leaves the reason why nothing is promoted where `tollfree doctor` finds it.
pub fn show_unpatched(why: Unpatched) {
    mem::forget(Mapping::create(why.mapping_name(), tollfree_sys::page_size()).map(|(mapping, _)| mapping));
}
