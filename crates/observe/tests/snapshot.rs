//! What a process counts is what a reader sees.

use tollfree_observe::{Counter, Page, Reason, Snapshot, Sockets};

#[test]
fn a_reader_sees_open_connections_and_the_totals_of_closed_ones() {
    let read = || Snapshot::of(std::process::id()).unwrap();
    assert!(read().is_none());

    let (page, file) = Page::<Sockets>::create().unwrap();
    let copy = std::os::fd::AsFd::as_fd(&file).try_clone_to_owned().unwrap();
    let (first, second) = (page.record(0).unwrap(), page.record(700).unwrap());
    first.describe(5, None);
    first.add(Counter::RingOut, 30);
    second.describe(9, Some(Reason::NoAnswer));
    second.add(Counter::KernelIn, 4);
    let open: Vec<_> = read().unwrap().connections.iter().map(|c| (c.fd, c.reason, c.counts.ring_out)).collect();
    assert_eq!(open, [(5, None, 30), (9, Some(Reason::NoAnswer), 0)]);

    page.retire(first);
    let after = read().unwrap();
    assert_eq!((after.connections.len(), after.totals.ring_out, after.totals.kernel_in), (1, 30, 4));
    page.retire(second);
    assert_eq!(read().unwrap().closed, [(None, 1), (Some(Reason::NoAnswer), 1)]);
    assert!(page.record(1 << 20).is_none());

    drop((file, copy));
    assert!(read().is_none());
}
