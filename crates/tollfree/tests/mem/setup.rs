//! Export, import, unimport, unexport and the list.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::{env, fs, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tollfree::mem::{self, Access, Import, Region, stream};
use tollfree::rpc::{Client, Server};

use crate::support::*;

#[test]
fn another_process_imports_by_name_while_the_exporter_does_nothing() {
    let importer = role(|name| {
        let import = Import::open(name).unwrap();
        assert_eq!((import.len(), import.access()), (5000, Access::ReadWrite));
        import.send(4995, b"hello").unwrap();
    });
    let (_dog, (region, name)) = (watchdog(), exported(5000, Access::ReadWrite));
    importer.start(&name).finish();
    assert_eq!(&contents(&region)[4994..], b"\0hello");
}

#[test]
#[cfg(not(feature = "fabric"))]
fn another_hosts_address_says_how_to_get_the_feature() {
    let (address, advice) = ("127.0.0.1:7000/name", "--features fabric");
    fails(Import::open(address), ErrorKind::Unsupported, advice);
    fails(Client::connect(address), ErrorKind::Unsupported, advice);
    fails(stream::connect(address), ErrorKind::Unsupported, advice);
}

#[test]
fn a_region_travels_over_a_socket_between_the_programs_own_bytes() {
    let (_dog, (mut near, mut far)) = (watchdog(), UnixStream::pair().unwrap());
    let region = Region::new(64, Access::ReadWrite).unwrap();
    waits(|| Import::receive(&far));
    near.write_all(b"a").unwrap();
    region.export_over(&near).unwrap();
    near.write_all(b"b").unwrap();
    drop(near);

    far.read_exact(&mut [0]).unwrap();
    let import = Import::receive(&far).unwrap();
    assert_eq!(std::io::read_to_string(far).unwrap(), "b");
    import.notify(0, b"x", 3).unwrap();
    assert_eq!(region.wait().unwrap().word(), 3);
}

#[test]
fn only_a_unix_socket_can_carry_a_region() {
    let (region, pipe) = (Region::new(1, Access::Read).unwrap(), std::io::pipe().unwrap());
    fails(region.export_over(&pipe.1), ErrorKind::InvalidInput, "Unix socket");
}

#[test]
fn the_list_shows_a_name_for_as_long_as_it_is_exported() {
    let ((region, first), second) = (exported(1, Access::Read), name());
    region.export(&second).unwrap();
    let _import = Import::open(&second).unwrap();
    let listed = |name: &String| mem::exports().unwrap().iter().filter(|&other| other == name).count();
    assert_eq!([listed(&first), listed(&second)], [1, 1]);
    region.unexport().unwrap();
    eventually(|| [listed(&first), listed(&second)] == [0, 0]);
    fails(Import::open(&first), ErrorKind::NotFound, &format!("no region named \"{first}\""));
}

#[test]
fn a_name_has_one_owner_for_each_kind_of_service() {
    let (_region, name) = exported(1, Access::Read);
    fails(Region::new(1, Access::Read).unwrap().export(&name), ErrorKind::AddrInUse, &name);
    fails(Client::connect(&name), ErrorKind::NotFound, "no server named");
    fails(stream::connect(&name), ErrorKind::NotFound, "no stream named");
    let _server = Server::bind(&name).unwrap();
    Client::connect(&name).unwrap();
}

#[test]
fn malformed_names_and_sizes_are_explained() {
    let region = Region::new(1, Access::Read).unwrap();
    for (name, why) in [("", "from 1 to 64"), (&"x".repeat(65), "from 1 to 64"), ("a b", "' '"), ("a\n", "'\\n'")] {
        fails(region.export(name), ErrorKind::InvalidInput, why);
        fails(Import::open(name), ErrorKind::InvalidInput, why);
    }
    fails(region.export("0/frames"), ErrorKind::InvalidInput, "'/'");
    fails(Import::open("alice/frames"), ErrorKind::InvalidInput, "UID/NAME");
    region.export(&format!("{:x<64}", name())).unwrap();
    for len in [0, usize::MAX] {
        fails(Region::new(len, Access::Read), ErrorKind::InvalidInput, &format!("cannot have {len} bytes"));
    }
    fails(Region::new(1 << 60, Access::Read), ErrorKind::OutOfMemory, "cannot make a region");
}

#[test]
fn unexport_keeps_the_bytes_their_address_and_pending_notifications() {
    let (_dog, (region, import)) = (watchdog(), pair(100_000));
    let (address, bytes) = (region.as_ptr(), pattern(1, 100_000));
    import.notify(0, &bytes, 9).unwrap();
    region.unexport().unwrap();

    assert_eq!((region.as_ptr(), contents(&region)), (address, bytes));
    assert_eq!(region.wait().unwrap().word(), 9);
    fails(region.wait(), ErrorKind::BrokenPipe, "unexported");
    fails(import.send(0, b"x"), ErrorKind::BrokenPipe, "unexported");
    fails(import.fetch(0, &mut [0]), ErrorKind::BrokenPipe, "unexported");
    fails(import.notify(0, b"x", 0), ErrorKind::BrokenPipe, "unexported");
}

#[test]
fn a_region_can_be_exported_again_but_old_imports_stay_dead() {
    let (_dog, (region, name)) = (watchdog(), exported(8, Access::ReadWrite));
    let old = Import::open(&name).unwrap();
    region.unexport().unwrap();
    region.export(&name).unwrap();
    Import::open(&name).unwrap().notify(0, &5_u64.to_le_bytes(), 0).unwrap();
    region.wait().unwrap();
    fails(old.send(0, &[1; 8]), ErrorKind::BrokenPipe, "unexported");
    assert_eq!(region.load(0).unwrap(), 5);
}

#[test]
fn unexport_leaves_a_sparse_region_sparse() {
    let (region, _import) = pair(1 << 36);
    region.store(1 << 35, 7).unwrap();
    region.unexport().unwrap();
    let mut resident = vec![0_u8; 1 << 12];
    // SAFETY: there is a byte for each page of the range.
    assert_eq!(unsafe { libc::mincore(region.as_ptr().cast(), 1 << 24, resident.as_mut_ptr()) }, 0);
    assert!(resident.iter().filter(|&&page| page & 1 == 1).count() <= 512);
    assert_eq!(region.load(1 << 35).unwrap(), 7);
}

#[test]
fn unexport_loses_no_send_that_succeeded_and_no_write_of_the_exporters() {
    const WORDS: usize = 1 << 20;
    let _dog = watchdog();
    for _ in 0..5 {
        let (region, import) = pair(16 * WORDS);
        let sent = thread::scope(|scope| {
            let send = |&index: &usize| import.send(16 * index, &1_u64.to_le_bytes()).is_ok();
            let sender = scope.spawn(move || (0..WORDS).take_while(send).count());
            scope.spawn(|| (0..WORDS / 8).for_each(|index| region.store(16 * index + 8, 2).unwrap()));
            eventually(|| region.load(0).unwrap() == 1 && region.load(8).unwrap() == 2);
            region.unexport().unwrap();
            sender.join().unwrap()
        });
        assert!((0..sent).all(|index| region.load(16 * index).unwrap() == 1));
        assert!((0..WORDS / 8).all(|index| region.load(16 * index + 8).unwrap() == 2));
    }
}

/// `.ci/fabric-check` runs these tests again on each transport, and they would pass on the wrong one too.
#[test]
fn a_name_leads_over_the_transport_that_was_asked_for() {
    let alone = role(|_| {
        let ((region, import), is_forced) = (pair(8), env::var("TOLLFREE_TRANSPORT").is_ok_and(|way| way == "fabric"));
        import.notify(0, b"x", 0).unwrap();
        assert_eq!(region.wait().unwrap().sender().is_remote(), is_forced);
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let is_connected = |inode: &str| {
            let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
            rows.any(|row| row[3] == "01" && format!("socket:[{}]", row[9]) == inode)
        };
        let files = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let ends = files.filter(|file| is_connected(&file.to_string_lossy())).count();
        // When both ends of rxm connect at once, there are two more for a moment.
        assert_eq!(ends.min(4), if is_forced { 2 + 2 * usize::from(is_on_rxm()) } else { 0 });
    });
    let _dog = watchdog();
    alone.start("").finish();
}

#[test]
fn nothing_is_left_of_what_was_dropped() {
    let alone = role(|name| {
        // Between hosts, a process keeps libfabric's threads and descriptors, and its session with each peer.
        let _first = pair(8);
        let_others_sleep();
        // The first count may still include what that pair needed only to meet.
        let is_back_at = |counts: [usize; 3]| holdings().into_iter().zip(counts).all(|(now, then)| now <= then);
        let before = holdings();
        let (region, server) = (Region::new(64, Access::ReadWrite).unwrap(), Server::bind(name).unwrap());
        let (listener, handler) = (stream::Listener::bind(name).unwrap(), region.handle(|_, _| {}).unwrap());
        region.export(name).unwrap();
        let idle = holdings();
        for _ in 0..20 {
            Import::open(name).unwrap().notify(0, b"x", 0).unwrap();
            drop((Client::connect(name).unwrap(), stream::connect(name).unwrap(), listener.accept().unwrap()));
        }
        eventually(|| is_back_at(idle));
        drop((region, server, listener, handler));
        eventually(|| is_back_at(before));
    });
    let _dog = watchdog();
    alone.start(&name()).finish();
}

#[test]
fn an_exporter_out_of_descriptors_says_so_and_recovers() {
    let exporter = role(|name| {
        let region = Region::new(8, Access::ReadWrite).unwrap();
        region.export(name).unwrap();
        let limit = Some(holdings()[0] as u64 + 24);
        setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        linger();
    });
    let (_dog, name) = (watchdog(), name());
    let mut exporter = exporter.start(&name);
    exporter.await_signal();
    let mut imports: Vec<_> = (0..32).map(|_| Import::open(&name)).collect();
    fails(imports.pop().unwrap(), ErrorKind::QuotaExceeded, "no descriptors");
    imports[0].as_ref().unwrap().send(0, b"x").unwrap();
    drop(imports);
    eventually(|| Import::open(&name).is_ok());
}

#[test]
fn a_region_takes_1024_importers_and_then_says_so() {
    let alone = role(|_| {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let (region, name) = exported(8, Access::ReadWrite);
        let mut imports: Vec<_> = (0..1024).map(|_| Import::open(&name).unwrap()).collect();
        fails(Import::open(&name), ErrorKind::QuotaExceeded, "too many peers");
        imports.pop().unwrap().notify(0, &[], 7).unwrap();
        assert_eq!(region.wait().unwrap().word(), 7);
        eventually(|| Import::open(&name).is_ok());
    });
    let _dog = watchdog();
    alone.start("").finish();
}

#[test]
fn a_forked_child_that_drops_its_copies_disturbs_nothing() {
    let alone = role(|_| {
        let ((region, import), name) = (pair(8), name());
        let server = tollfree::rpc::Server::bind(&name).unwrap();
        let client = tollfree::rpc::Client::connect(&name).unwrap();
        let mut call = client.start(b"").unwrap();
        let request = server.receive().unwrap();
        let_others_sleep();
        // SAFETY: the library's thread is idle and holds no lock, and the child only tries, drops and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                drop(request);
                let is_refused = region.unexport().is_err_and(|error| error.kind() == ErrorKind::Unsupported);
                drop((import, region));
                libc::_exit((!is_refused).into());
            }
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        import.notify(0, b"x", 4).unwrap();
        assert_eq!(region.wait().unwrap().word(), 4);
        request.reply(b"the parent's").unwrap();
        assert_eq!(call.wait().unwrap(), b"the parent's");
    });
    let _dog = watchdog();
    alone.start("").finish();
}

#[test]
fn a_forked_child_that_uses_its_parents_handles_is_refused() {
    let alone = role(|_| {
        let ((region, import), (server, client, _)) = (pair(16), crate::rpc::connected());
        let (mut reader, mut writer) = crate::stream::pipe();
        let (mut call, request) = (client.start(b"").unwrap(), server.receive().unwrap());
        let mut redirect = region.redirect(0..8, &region, 8).unwrap();
        std::io::Write::write_all(&mut writer, b"ab").unwrap();
        let (bytes, room) = (reader.peek(2).unwrap(), writer.reserve(1).unwrap());
        let_others_sleep();
        // SAFETY: the library's threads are idle and hold no lock, and the child only tries, drops and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcomes = [
                bytes.consume(1),
                room.commit(1),
                reader.peek(1).map(drop),
                writer.reserve(1).map(drop),
                import.send(0, b"child"),
                import.fetch(0, &mut [0]),
                import.notify(0, &[], 1),
                region.wait().map(drop),
                region.poll().map(drop),
                region.handle(|_, _| {}).map(drop),
                redirect.finish().map(drop),
                client.call(b"").map(drop),
                call.wait().map(drop),
                server.receive().map(drop),
                request.reply(b"the child's"),
            ];
            drop((redirect, call));
            let is_refused =
                |outcome: &std::io::Result<()>| outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Unsupported);
            // SAFETY: a plain system call.
            unsafe {
                libc::_exit(outcomes.iter().position(|outcome| !is_refused(outcome)).map_or(0, |at| at as i32 + 1))
            };
        }
        let mut status = -1;
        // SAFETY: as above.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        import.notify(0, b"parent's", 4).unwrap();
        assert_eq!((region.wait().unwrap().word(), redirect.finish().unwrap()), (4, 0..8));
        request.reply(b"the parent's").unwrap();
        assert_eq!((call.wait().unwrap(), reader.peek(0).unwrap().len()), (b"the parent's".to_vec(), 2));
    });
    let _dog = watchdog();
    alone.start("").finish();
}
