//! The addresses at which peers may read and write directly.
//!
//! A provider in software checks a key when a transfer starts, and then goes on copying at that address even if the
//! registration is closed. It never tells the target when it has finished. So a peer that closed an import in the
//! middle of a transfer would reach whatever was mapped there next.
//!
//! Hence a region is registered at a second mapping, in a **reservation**: a range that stays reserved when its import
//! ends, and holds zero pages then. It is reused only for the same rights and to the same session, until that ends. A
//! key is good on any connection, so reservations go back to the kernel only when no session is left.

#![allow(unsafe_code)] // It maps at fixed addresses.

use std::cell::Cell;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::rc::Rc;

use rustix::io::Result;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use tollfree_rma_protocol::posted::DATA_OFFSET;
use tollfree_sys::page_size;

use crate::provider::objects::{Place, Registrar, Registration, rights};

struct Reservation {
    start: *mut c_void,
    /// A power of two, so that few reservations serve regions of all sizes.
    size: usize,
    is_writable: bool,
    /// The session that has used it, or zero if that has ended.
    session: Cell<u32>,
    /// Unset while a region is mapped here, and for good if a mapping has failed.
    is_vacant: Cell<bool>,
}

#[derive(Default)]
pub struct Reservations(Vec<Rc<Reservation>>);

/// A region in a reservation, and its registration.
pub struct RegisteredRegion {
    registration: Option<Registration>,
    reservation: Rc<Reservation>,
}

impl Reservation {
    fn reserve(size: usize, is_writable: bool) -> Result<Self> {
        // SAFETY: the kernel picks the address.
        let start = unsafe {
            mm::mmap_anonymous(null_mut(), size, ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE)
        }?;
        Ok(Self { start, size, is_writable, session: Cell::new(0), is_vacant: Cell::new(true) })
    }

    fn access(&self) -> ProtFlags {
        if self.is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ }
    }

    /// Returns whether the range is still this reservation's. A transfer that goes on would crash the process on pages
    /// that it could not access, so the region stays if there are no blank ones to be had.
    fn replace_with_zeros(&self) -> bool {
        // Under `mlockall`, a mapping that was accessible from the start would be filled at once.
        let Ok(fresh) = Self::reserve(self.size, self.is_writable) else { return true };
        // SAFETY: the ranges are these two reservations', and no reference covers them.
        unsafe {
            let _ = mm::munlock(fresh.start, self.size);
            if mm::mprotect(fresh.start, self.size, MprotectFlags::from_bits_retain(self.access().bits())).is_err() {
                return true;
            }
            let has_moved =
                mm::mremap_fixed(fresh.start, self.size, self.size, MremapFlags::MAYMOVE, self.start).is_ok();
            fresh.is_vacant.set(!has_moved);
            has_moved
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // After a failure, part of the range may be someone else's.
        if self.is_vacant.get() {
            // SAFETY: the range is this reservation's, and no endpoint is left that could be using it.
            let _ = unsafe { mm::munmap(self.start, self.size) };
        }
    }
}

impl Reservations {
    /// Maps and registers the `size` bytes that follow the posted receives in a region's file.
    ///
    /// # Safety
    ///
    /// The file must be sealed at a size that holds them, or a peer's access could fault.
    pub unsafe fn register_region(
        &mut self,
        (file, size): (BorrowedFd<'_>, usize),
        is_writable: bool,
        session: u32,
        registrar: Registrar,
    ) -> Option<RegisteredRegion> {
        let room = size.checked_next_power_of_two()?.max(page_size());
        let vacant = |session| {
            let fits = |reservation: &&Rc<Reservation>| {
                (reservation.size, reservation.is_writable, reservation.session.get()) == (room, is_writable, session)
            };
            self.0.iter().filter(fits).find(|reservation| reservation.is_vacant.get()).cloned()
        };
        let reservation = vacant(session).or_else(|| vacant(0)).or_else(|| {
            self.0.push(Rc::new(Reservation::reserve(room, is_writable).ok()?));
            self.0.last().cloned()
        })?;
        reservation.session.set(session);
        reservation.is_vacant.set(false);
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces part of the reservation, which no reference covers.
        unsafe { mm::mmap(reservation.start, size, reservation.access(), flags, file, DATA_OFFSET as u64) }.ok()?;
        let rights = rights::PEER_READS | if is_writable { rights::PEER_WRITES } else { 0 };
        // SAFETY: the reservation stays mapped, with these rights, for as long as there is an endpoint.
        let registration = unsafe { registrar.register(reservation.start.cast(), size, rights) }.ok();
        Some(RegisteredRegion { registration, reservation }).filter(|registered| registered.registration.is_some())
    }

    /// Hears that a session's endpoints have closed, and whether it was the last. If so, the reservations are unmapped.
    ///
    /// # Safety
    ///
    /// Both must be true, since an open endpoint may still be copying to a reservation.
    pub unsafe fn release(&mut self, session: u32, was_last: bool) {
        self.0
            .iter()
            .filter(|reservation| reservation.session.get() == session)
            .for_each(|reservation| reservation.session.set(0));
        if was_last {
            self.0.clear();
        }
    }
}

impl RegisteredRegion {
    pub fn place(&self) -> Option<Place> {
        self.registration.as_ref().map(|registration| registration.place)
    }
}

impl Drop for RegisteredRegion {
    fn drop(&mut self) {
        self.registration = None;
        self.reservation.is_vacant.set(self.reservation.replace_with_zeros());
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use tollfree_shm::mapping::Mapping;
    use tollfree_shm::window::Window;

    use super::*;
    use crate::provider::objects::{Operation, Posting};
    use crate::provider::tests::{connected, drive, loopback};

    /// More than the sockets between the two ends hold.
    const SIZE: usize = 64 << 20;

    fn byte(memory: Window<'_>, index: usize) -> u8 {
        let mut byte = [0];
        memory.skip(index).read(&mut byte);
        byte[0]
    }

    #[test]
    fn a_write_that_outlasts_its_import_reaches_only_zero_pages() {
        let (domain, mut reservations, source) = (loopback(), Reservations::default(), Mapping::private(SIZE).unwrap());
        let [(region, file), (other, others_file)] =
            [(); 2].map(|()| Mapping::create(c"test", DATA_OFFSET + SIZE).unwrap());
        [0, SIZE - 1].into_iter().for_each(|index| source.window().skip(index).write(b"x"));
        // SAFETY: `Mapping::create` has sealed the file, which is long enough.
        let registered =
            unsafe { reservations.register_region((file.as_fd(), SIZE), true, 1, domain.registrar()) }.unwrap();
        // SAFETY: no peer gets any right.
        let own = unsafe { domain.registrar().register(source.as_ptr(), SIZE, rights::SOURCE) }.unwrap();
        // SAFETY: the range stays mapped until `reservations` is dropped.
        let (ends, reserved) = (connected(domain), unsafe { Window::new(registered.reservation.start.cast(), SIZE) });
        let posting = Posting { start: source.as_ptr(), size: SIZE, registration: &own, token: 1 };
        // SAFETY: the bytes and their registration outlive the endpoint.
        assert!(unsafe { ends[0].post(Operation::Write(registered.place().unwrap()), posting) }.is_ok());
        drive(domain, |_| byte(region.window(), DATA_OFFSET) != 0);

        drop(registered);
        // SAFETY: `Mapping::create` has sealed the file, which is long enough.
        let _next =
            unsafe { reservations.register_region((others_file.as_fd(), SIZE), true, 2, domain.registrar()) }.unwrap();
        assert_eq!(byte(reserved, SIZE - 1), 0);
        drive(domain, |_| byte(reserved, SIZE - 1) != 0);
        assert_eq!([&region, &other].map(|memory| byte(memory.window(), DATA_OFFSET + SIZE - 1)), [0; 2]);
    }

    #[test]
    fn a_reservation_is_reused_only_with_the_same_rights_and_by_the_same_session_until_that_ends() {
        let (registrar, mut reservations) = (loopback().registrar(), Reservations::default());
        let (_region, file) = Mapping::create(c"test", DATA_OFFSET + 4 * page_size()).unwrap();
        let register = |reservations: &mut Reservations, pages, is_writable, session| {
            // SAFETY: `Mapping::create` has sealed the file, which is long enough.
            unsafe {
                reservations.register_region((file.as_fd(), pages * page_size()), is_writable, session, registrar)
            }
            .unwrap()
            .reservation
            .start
        };
        let first = register(&mut reservations, 4, true, 1);
        assert_eq!(register(&mut reservations, 3, true, 1), first);
        assert!(register(&mut reservations, 4, false, 1) != first && register(&mut reservations, 4, true, 2) != first);
        // SAFETY: no endpoint is open.
        unsafe { reservations.release(1, false) };
        assert_eq!((register(&mut reservations, 4, true, 3), reservations.0.len()), (first, 3));
        // SAFETY: no endpoint is open.
        unsafe { reservations.release(3, true) };
        assert!(reservations.0.is_empty());
    }
}
