//! Which files are fit to map.

use std::os::fd::AsFd;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::Errno;
use tollfree_shm::mapping::Mapping;

const SIZE: usize = 4096;

#[test]
fn only_a_file_sealed_at_the_right_size_is_mapped() {
    let (_mapping, sealed) = Mapping::create(c"test", SIZE).unwrap();
    assert_eq!(Mapping::open(sealed.as_fd(), SIZE).unwrap().size(), SIZE);
    assert_eq!(ftruncate(&sealed, 0), Err(Errno::PERM));
    assert_eq!(Mapping::open(sealed.as_fd(), 2 * SIZE).err(), Some(Errno::INVAL));

    let unsealed = memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&unsealed, SIZE as u64).unwrap();
    assert_eq!(Mapping::open(unsealed.as_fd(), SIZE).err(), Some(Errno::INVAL));

    let (pipe, _) = std::io::pipe().unwrap();
    assert_eq!(Mapping::open(pipe.as_fd(), SIZE).err(), Some(Errno::INVAL));
}
