//! Each call that waits parks its fiber. What it waits for is done by a sibling, which a blocked thread would stop.

use std::cell::Cell;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use tollfree::mem::stream::{self, Listener};
use tollfree::mem::{Access, Import, Region};
use tollfree::rpc::Client;
use tollfree_rma_protocol::posted::{DATA_OFFSET, PostedReceives, Route};
use tollfree_shm::mapping::Mapping;

use crate::protection::{connect_by_hand, me};
use crate::rpc::{connected, echo};
use crate::stream::pipe;
use crate::support::*;

pub fn on_a_fiber(test: impl Fn() + Sync) {
    let _dog = watchdog();
    // SAFETY: no thread-local refers to a fiber's stack.
    unsafe { tollfree::Group::new().run(|_| test()) }.unwrap();
}

/// Runs `call` on a fiber of its own, shows that it is parked, and has this fiber release it.
#[track_caller]
fn parks<T: 'static>(call: impl FnOnce() -> io::Result<T> + 'static, release: impl FnOnce()) -> T {
    let fiber = tollfree::spawn(call).unwrap();
    tollfree::sleep(Duration::from_millis(10)).unwrap();
    assert!(!fiber.is_finished());
    release();
    fiber.join().unwrap().unwrap()
}

#[test]
fn setting_up_parks() {
    on_a_fiber(|| {
        let (region, name) = exported(8, Access::ReadWrite);
        let (near, far) = UnixStream::pair().unwrap();
        parks(move || Import::receive(far), || region.export_over(&near).unwrap());

        let (release, released) = mpsc::channel();
        let released = Mutex::new(released);
        region.allow(move |_| released.lock().unwrap().recv().unwrap_or(true));
        parks(move || Import::open(&name), || release.send(true).unwrap());
        drop(release);

        let ((mut near, far), region) = (UnixStream::pair().unwrap(), Rc::new(region));
        [&near, &far].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        while near.write(&[0; 4096]).is_ok() {}
        let kept = region.clone();
        parks(move || kept.export_over(near), || drop(io::copy(&mut &far, &mut io::sink())));
        region.unexport().unwrap();
    });
}

#[test]
fn waiting_for_a_notification_or_for_room_parks() {
    on_a_fiber(|| {
        let (region, import) = pair(8);
        let (region, sender) = (Rc::new(region), import.clone());
        let waiter = region.clone();
        assert_eq!(parks(move || waiter.wait(), || import.notify(0, &[], 5).unwrap()).word(), 5);
        (0..QUEUE).for_each(|word| import.notify(0, &[], word).unwrap());
        parks(move || sender.notify(0, &[], 0), || assert!(region.wait().is_ok()));
    });
}

#[test]
fn masking_and_removing_a_busy_handler_park() {
    on_a_fiber(|| {
        let ((region, import), (release, released)) = (pair(8), mpsc::channel());
        let (report, reports) = tollfree::sync::channel(1);
        let handler = region.handle(move |_, _| assert!(report.send(()).is_ok() && released.recv().is_ok())).unwrap();
        let occupy = || import.notify(0, &[], 0).and_then(|()| reports.recv()).unwrap();
        occupy();
        let handler = parks(move || handler.mask().map(drop).map(|()| handler), || release.send(()).unwrap());
        occupy();
        let remove = move || {
            drop(handler);
            Ok(())
        };
        parks(remove, || release.send(()).unwrap());
    });
}

#[test]
fn finishing_a_held_redirection_parks() {
    on_a_fiber(|| {
        let (region, name) = exported(16, Access::ReadWrite);
        let (offer, files) = connect_by_hand("region", me(), &name);
        let memory = Mapping::open(files[3].as_fd(), DATA_OFFSET + 16).unwrap();
        let finisher = tollfree::spawn(move || {
            let mut redirect = region.redirect(0..8, &region, 8).unwrap();
            tollfree::sleep(Duration::from_millis(1)).and_then(|()| redirect.finish())
        });
        tollfree::yield_now();
        let Route::Posted(claim) = PostedReceives::of(&memory).route(0..8, offer.peer_token) else {
            panic!("nothing is posted")
        };
        tollfree::sleep(Duration::from_millis(10)).unwrap();
        claim.commit();
        assert_eq!(finisher.unwrap().join().unwrap().unwrap(), 0..8);
    });
}

#[test]
fn accept_peek_and_reserve_park() {
    on_a_fiber(|| {
        let name = name();
        let listener = Listener::bind(&name).unwrap();
        parks(move || listener.accept().map(|stream| (stream, listener)), || drop(stream::connect(&name).unwrap()));
        let (mut reader, mut writer) = pipe();
        let fill = || writer.reserve(256 << 10).unwrap().commit(256 << 10).unwrap();
        let mut reader = parks(move || reader.peek(1).map(drop).map(|()| reader), fill);
        parks(move || writer.reserve(1).map(drop), || reader.peek(1).unwrap().consume(1).unwrap());
    });
}

#[test]
fn receive_start_and_wait_park() {
    on_a_fiber(|| {
        let (server, client, _) = connected();
        let (server, client) = (Rc::new(server), Rc::new(client));
        let (receiver, [caller, starter]) = (server.clone(), [(); 2].map(|()| client.clone()));
        parks(move || receiver.receive(), || drop(client.start(b"").unwrap()));
        assert_eq!(parks(move || caller.call(b"hello"), || echo(&server, 1)), b"hello");
        drop(client.start(&[0; 200_000]).unwrap());
        parks(move || starter.start(&[0; 200_000]).map(drop), || drop(server.receive().unwrap()));
    });
}

#[test]
fn cancelling_the_fiber_that_leads_the_wait_strands_no_other() {
    on_a_fiber(|| {
        let (region, import) = pair(8);
        let region = Rc::new(region);
        let [first, second] = [(); 2].map(|()| {
            let region = region.clone();
            let fiber = tollfree::spawn(move || region.wait()).unwrap();
            tollfree::sleep(Duration::from_millis(5)).unwrap();
            fiber
        });
        first.cancel();
        assert_eq!(first.join().unwrap().unwrap_err().raw_os_error(), Some(libc::ECANCELED));
        import.notify(0, &[], 1).unwrap();
        assert_eq!(second.join().unwrap().unwrap().word(), 1);
        assert_eq!(region.unexport().and_then(|()| region.wait()).unwrap_err().kind(), ErrorKind::BrokenPipe);
    });
}

#[test]
fn a_fiber_that_never_has_to_wait_still_lets_its_siblings_run() {
    on_a_fiber(|| {
        let (region, import): (Region, _) = pair(8);
        let ran = Rc::new(Cell::new(false));
        let flag = ran.clone();
        tollfree::spawn(move || flag.set(true)).unwrap();
        while !ran.get() {
            import.notify(0, &[], 0).and_then(|()| region.wait()).unwrap();
        }
    });
}

#[test]
fn hundreds_of_fibers_share_a_client() {
    let (server, _, name) = connected();
    let server = std::thread::spawn(move || (echo(&server, 300 * 20), server));
    on_a_fiber(|| {
        let client = Rc::new(Client::connect(&name).unwrap());
        let spawn = |fiber: u32| {
            let client = client.clone();
            let is_echoed =
                move |call: u32| client.call_value::<_, (u32, u32)>(&(fiber, call)).unwrap() == (fiber, call);
            tollfree::spawn(move || (0..20).all(is_echoed)).unwrap()
        };
        assert!((0..300).map(spawn).collect::<Vec<_>>().into_iter().all(|fiber| fiber.join().unwrap()));
    });
    server.join().unwrap();
}
