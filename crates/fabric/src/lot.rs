//! The addresses at which peers may read and write directly.
//!
//! A provider in software checks a key when a transfer starts, and then goes on copying at that address even if the
//! registration is closed. It never tells the target when it has finished. So a peer that closed an import in the middle
//! of a transfer would reach whatever was mapped there next.
//!
//! Hence a region is registered at a second mapping, in a **lot**: a range that stays reserved when its import ends, and
//! holds blank pages then. It is let again only for the same rights and to the same session, until that ends. A key is
//! good on any connection, so lots go back to the kernel only when no session is left.

#![allow(unsafe_code)] // It maps at fixed addresses.

use std::cell::Cell;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::rc::Rc;

use rustix::io::Result;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use tollfree_rma_protocol::board::DATA_OFFSET;
use tollfree_sys::page_size;

use crate::provider::{Place, Registrar, Registration, rights};

struct Lot {
    start: *mut c_void,
    /// A power of two, so that few lots serve regions of all sizes.
    size: usize,
    is_writable: bool,
    /// The session that has used it, or zero if that has ended.
    session: Cell<u32>,
    /// Unset while a region is mapped here, and for good if a mapping has failed.
    is_vacant: Cell<bool>,
}

#[derive(Default)]
pub struct Lots(Vec<Rc<Lot>>);

/// A region in a lot, and its registration.
pub struct Tenancy {
    registration: Option<Registration>,
    lot: Rc<Lot>,
}

impl Lot {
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

    /// Returns whether the range is still this lot's. A transfer that goes on would crash the process on pages that it
    /// could not access, so the region stays if there are no blank ones to be had.
    fn blank(&self) -> bool {
        // Under `mlockall`, a mapping that was accessible from the start would be filled at once.
        let Ok(fresh) = Self::reserve(self.size, self.is_writable) else { return true };
        // SAFETY: the ranges are these two lots', and no reference covers them.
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

impl Drop for Lot {
    fn drop(&mut self) {
        // After a failure, part of the range may be someone else's.
        if self.is_vacant.get() {
            // SAFETY: the range is this lot's, and no endpoint is left that could be using it.
            let _ = unsafe { mm::munmap(self.start, self.size) };
        }
    }
}

impl Lots {
    /// Maps and registers the `size` bytes that follow the board in a region's file, which must be sealed.
    pub fn lease(
        &mut self,
        (file, size): (BorrowedFd<'_>, usize),
        is_writable: bool,
        session: u32,
        registrar: Registrar,
    ) -> Option<Tenancy> {
        let room = size.checked_next_power_of_two()?.max(page_size());
        let vacant = |session| {
            let fits = |lot: &&Rc<Lot>| (lot.size, lot.is_writable, lot.session.get()) == (room, is_writable, session);
            self.0.iter().filter(fits).find(|lot| lot.is_vacant.get()).cloned()
        };
        let lot = vacant(session).or_else(|| vacant(0)).or_else(|| {
            self.0.push(Rc::new(Lot::reserve(room, is_writable).ok()?));
            self.0.last().cloned()
        })?;
        lot.session.set(session);
        lot.is_vacant.set(false);
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces part of the lot, which no reference covers.
        unsafe { mm::mmap(lot.start, size, lot.access(), flags, file, DATA_OFFSET as u64) }.ok()?;
        let rights = rights::PEER_READS | if is_writable { rights::PEER_WRITES } else { 0 };
        // SAFETY: the lot stays mapped, with these rights, for as long as there is an endpoint.
        let registration = unsafe { registrar.register(lot.start.cast(), size, rights) }.ok();
        Some(Tenancy { registration, lot }).filter(|tenancy| tenancy.registration.is_some())
    }

    /// Hears that a session's endpoints have closed, and whether it was the last. If so, the lots are unmapped, so
    /// no other endpoint may be open.
    pub fn release(&mut self, session: u32, was_last: bool) {
        self.0.iter().filter(|lot| lot.session.get() == session).for_each(|lot| lot.session.set(0));
        if was_last {
            self.0.clear();
        }
    }
}

impl Tenancy {
    pub fn place(&self) -> Option<Place> {
        self.registration.as_ref().map(|registration| registration.place)
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.registration = None;
        self.lot.is_vacant.set(self.lot.blank());
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use tollfree_shm::mapping::Mapping;

    use super::*;
    use crate::provider::tests::{connected, drive, loopback};
    use crate::provider::{Operation, Posting};

    /// More than the sockets between the two ends hold.
    const SIZE: usize = 64 << 20;

    fn byte(start: *mut u8, index: usize) -> u8 {
        // SAFETY: each caller's memory is mapped, and only this thread drives the provider.
        unsafe { start.add(index).read_volatile() }
    }

    #[test]
    fn a_write_that_outlasts_its_import_lands_in_blank_pages() {
        let (domain, mut lots, source) = (loopback(), Lots::default(), Mapping::private(SIZE).unwrap());
        let [(region, file), (other, others_file)] =
            [(); 2].map(|()| Mapping::create(c"test", DATA_OFFSET + SIZE).unwrap());
        [0, SIZE - 1].into_iter().for_each(|index| source.window().skip(index).write(b"x"));
        let tenancy = lots.lease((file.as_fd(), SIZE), true, 1, domain.registrar()).unwrap();
        // SAFETY: no peer gets any right.
        let own = unsafe { domain.registrar().register(source.as_ptr(), SIZE, rights::SOURCE) }.unwrap();
        let (ends, start) = (connected(domain), tenancy.lot.start.cast());
        let posting = Posting { start: source.as_ptr(), size: SIZE, registration: &own, token: 1 };
        // SAFETY: the bytes and their registration outlive the endpoint.
        assert!(unsafe { ends[0].post(Operation::Write(tenancy.place().unwrap()), posting) }.is_ok());
        drive(domain, |_| byte(region.as_ptr(), DATA_OFFSET) != 0);

        drop(tenancy);
        let _next = lots.lease((others_file.as_fd(), SIZE), true, 2, domain.registrar()).unwrap();
        assert_eq!(byte(start, SIZE - 1), 0);
        drive(domain, |_| byte(start, SIZE - 1) != 0);
        assert_eq!([&region, &other].map(|memory| byte(memory.as_ptr(), DATA_OFFSET + SIZE - 1)), [0; 2]);
    }

    #[test]
    fn a_lot_is_let_again_only_for_the_same_rights_and_to_the_same_session_until_that_ends() {
        let (registrar, mut lots) = (loopback().registrar(), Lots::default());
        let (_region, file) = Mapping::create(c"test", DATA_OFFSET + 4 * page_size()).unwrap();
        let visit = |lots: &mut Lots, pages, is_writable, session| {
            lots.lease((file.as_fd(), pages * page_size()), is_writable, session, registrar).unwrap().lot.start
        };
        let first = visit(&mut lots, 4, true, 1);
        assert_eq!(visit(&mut lots, 3, true, 1), first);
        assert!(visit(&mut lots, 4, false, 1) != first && visit(&mut lots, 4, true, 2) != first);
        lots.release(1, false);
        assert_eq!((visit(&mut lots, 4, true, 3), lots.0.len()), (first, 3));
        lots.release(3, true);
        assert!(lots.0.is_empty());
    }
}
