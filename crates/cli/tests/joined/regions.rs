//! A region that is passed over a promoted socket.

use std::io::{ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use tollfree::mem::{Access, Import, Region};

use crate::launched_copy::{await_promotion, expect, launched_on_each_back_end};

fn pass_regions() {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
    let (near, far) = (UnixStream::connect(folder.path().join("socket")).unwrap(), listener.accept().unwrap().0);
    let region = Region::new(8, Access::ReadWrite).unwrap();
    await_promotion([&near, &far]);

    (&near).write_all(b"before").unwrap();
    region.export_over(&near).unwrap();
    (&near).write_all(b"after").unwrap();
    expect(&far, b"before");
    Import::receive(&far).unwrap().notify(0, &[], 7).unwrap();
    expect(&far, b"after");
    assert_eq!(region.wait().unwrap().word(), 7);

    for is_allowed in [true, false] {
        await_promotion([&near, &far]);
        region.allow(move |_| is_allowed);
        thread::scope(|scope| {
            let importer = scope.spawn(|| Import::receive(&far).err().map(|error| error.kind()));
            // The importer is likely to be asleep by then. The test is right if it is not.
            thread::sleep(Duration::from_millis(50));
            assert_eq!(region.export_over(&near).is_ok(), is_allowed);
            assert_eq!(importer.join().unwrap(), (!is_allowed).then_some(ErrorKind::PermissionDenied));
        });
    }
    await_promotion([&near, &far]);
}

#[test]
fn an_offer_keeps_its_place_among_the_bytes_of_a_promoted_socket() {
    launched_on_each_back_end(pass_regions);
}
