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

#[test]
fn a_secret_mapping_is_kept_from_children_and_core_dumps() {
    let mapping = Mapping::secret(1 << 16).unwrap();
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let (_, own) = maps.split_once(&format!("\n{:x}-", mapping.as_ptr().addr())).unwrap();
    let flags = own.lines().find(|line| line.starts_with("VmFlags:")).unwrap();
    assert!(flags.contains(" wf") && flags.contains(" dd"), "{flags}");
}
