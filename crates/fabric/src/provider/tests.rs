//! What protection takes the provider to do, on the loopback device.

use std::time::{Duration, Instant};

use tollfree_shm::mapping::Mapping;
use tollfree_sys::page_size;

use crate::provider::domain::{Domain, Event};
use crate::provider::objects::{Endpoint, Operation, Place, Posting, rights};
use crate::provider::signal;

pub fn loopback() -> Domain {
    Domain::open(([127, 0, 0, 1], 0).into(), true).unwrap().0
}

/// Connects a domain to itself.
pub fn connected(domain: Domain) -> [Endpoint; 2] {
    let (near, mut far, mut count) = (domain.connect(domain.address().unwrap()).unwrap(), None, 0);
    drive(domain, |event| {
        match event {
            Some(Event::Requested(request)) => far = domain.answer(request, true).ok(),
            Some(Event::Connected(_)) => count += 1,
            _ => {}
        }
        count == 2
    });
    [near, far.unwrap()]
}

pub fn drive(domain: Domain, mut is_over: impl FnMut(Option<Event>) -> bool) {
    let start = Instant::now();
    while !is_over(domain.event()) {
        domain.complete(&mut Default::default());
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting");
    }
}

#[test]
fn a_write_needs_the_random_key_and_the_right() {
    let domain = loopback();
    let [source, target] = [(); 2].map(|()| Mapping::private(page_size()).unwrap());
    let register = |memory: &Mapping, rights| {
        // SAFETY: no reference covers the memory, which outlives the endpoints.
        unsafe { domain.registrar().register(memory.as_ptr(), page_size(), rights) }.unwrap()
    };
    let own = register(&source, rights::SOURCE);
    let [readable, writable] = [0, rights::PEER_WRITES].map(|more| register(&target, rights::PEER_READS | more));
    assert!(readable.place.key.abs_diff(writable.place.key) > 1 << 20);

    source.window().write(b"x");
    let guessed = Place { key: writable.place.key ^ 1, ..writable.place };
    for (place, lands) in [(readable.place, false), (guessed, false), (writable.place, true)] {
        let (ends, mut byte) = (connected(domain), [0]);
        let posting = Posting { start: source.as_ptr(), size: 1, registration: &own, token: 1 };
        // SAFETY: the byte and its registration outlive the endpoint.
        assert!(unsafe { ends[0].post(Operation::Write(place), posting) }.is_ok());
        drive(domain, |event| {
            target.window().read(&mut byte);
            byte != [0] || matches!(event, Some(Event::Ended(..)))
        });
        assert_eq!(byte == *b"x", lands);
    }
}

/// The completion is made by the call that posts, so no packet arrives to wake anyone.
#[test]
fn a_sleeper_hears_of_a_completion_that_another_thread_causes() {
    let (domain, source) = (loopback(), Mapping::private(page_size()).unwrap());
    // SAFETY: no peer gets any right.
    let own = unsafe { domain.registrar().register(source.as_ptr(), page_size(), rights::SOURCE) }.unwrap();
    let ends = connected(domain);
    drive(domain, |_| domain.may_sleep());
    let [.., signal] = domain.descriptors();
    assert!(!domain.descriptors().into_iter().any(signal::is_readable));

    let posting = Posting { start: source.as_ptr(), size: 1, registration: &own, token: 1 };
    // SAFETY: the byte and its registration outlive the endpoint.
    assert!(unsafe { ends[0].post(Operation::Send, posting) }.is_ok());
    assert!(domain.descriptors().into_iter().any(signal::is_readable));
    assert_eq!(domain.complete(&mut Default::default()).len(), 1);
    assert_eq!(signal::is_readable(signal), domain.signal.is_some(), "a poll leaves a signal that was set aside");
}

/// In libfabric 2 the set has more members, and is left as it is.
#[test]
fn a_signal_that_is_alone_in_its_set_is_set_aside() {
    let domain = loopback();
    let set = std::os::fd::AsRawFd::as_raw_fd(&domain.descriptors()[0]);
    let members = std::fs::read_to_string(format!("/proc/self/fdinfo/{set}")).unwrap().matches("tfd:").count();
    assert!(if domain.signal.is_some() { members == 0 } else { members > 1 }, "{members} members");
}
