//! Which files are fit to map.

use std::os::fd::AsFd;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::Errno;
use tollfree_mem::region::{PAGE, Region};

#[test]
fn only_a_file_sealed_at_the_right_size_is_mapped() {
    let (_region, sealed) = Region::create(c"test", PAGE).unwrap();
    assert_eq!(Region::open(sealed.as_fd(), PAGE).unwrap().size(), PAGE);
    assert_eq!(ftruncate(&sealed, 0), Err(Errno::PERM));
    assert_eq!(Region::open(sealed.as_fd(), 2 * PAGE).err(), Some(Errno::INVAL));

    let unsealed = memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&unsealed, PAGE as u64).unwrap();
    assert_eq!(Region::open(unsealed.as_fd(), PAGE).err(), Some(Errno::INVAL));

    let (pipe, _) = std::io::pipe().unwrap();
    assert_eq!(Region::open(pipe.as_fd(), PAGE).err(), Some(Errno::INVAL));
}
