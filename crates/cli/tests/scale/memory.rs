//! Large and many regions, many clients and long messages.

use std::thread;

use tollfree::mem::{Access, Import, Region};
use tollfree::rpc::{Client, Server};

use crate::child::{capped, tenfold};
use crate::{assert_refused, name, needs_descriptors};

#[test]
fn the_far_end_of_a_terabyte_is_reached_and_survives_unexporting() {
    let (region, last) = (Region::new(1 << 40, Access::ReadWrite).unwrap(), (1 << 40) - 8);
    region.export(&name("large")).unwrap();
    let import = Import::open(&name("large")).unwrap();
    import.notify(last, &7_u64.to_ne_bytes(), 0).unwrap();
    assert_eq!(region.wait().unwrap().range(), last..last + 8);
    assert_refused(import.send(last, &[0; 9]), "out of bounds");
    region.unexport().unwrap();
    assert_eq!(region.load(last).unwrap(), 7);
}

#[test]
fn a_region_larger_than_the_address_space_is_refused() {
    capped(|| {
        for length in [1 << 57, usize::MAX] {
            assert_refused(Region::new(length, Access::ReadWrite), &format!("{length} bytes"));
        }
    });
}

#[test]
#[ignore = "takes 1,000 threads"]
fn a_thousand_regions_are_exported_at_once() {
    if !needs_descriptors(12_000) {
        return;
    }
    let pair = |number| {
        let region = Region::new(4096, Access::ReadWrite).unwrap();
        region.export(&name(number)).unwrap();
        (region, Import::open(&name(number)).unwrap())
    };
    tenfold(100, |count| {
        let pairs: Vec<_> = (0..count).map(pair).collect();
        (0..).zip(&pairs).for_each(|(number, (_, import))| import.notify(0, b"x", number).unwrap());
        assert!((0..).zip(&pairs).all(|(number, (region, _))| region.wait().unwrap().word() == number));
    });
}

#[test]
#[ignore = "takes 4,000 descriptors"]
fn a_server_refuses_nine_tenths_of_its_callers_and_serves_the_rest() {
    if !needs_descriptors(5000) {
        return;
    }
    tenfold(1024, |callers| {
        let server = Server::bind(&name("crowded")).unwrap();
        let clients: Vec<_> = (0..1024).map(|_| Client::connect(&name("crowded")).unwrap()).collect();
        (1024..callers).for_each(|_| assert_refused(Client::connect(&name("crowded")), "too many peers"));
        let mut calls: Vec<_> =
            (0_u32..).zip(&clients).map(|(number, one)| one.start_value(&number).unwrap()).collect();
        for request in clients.iter().map(|_| server.receive().unwrap()) {
            let number: u32 = request.value().unwrap();
            request.reply_value(&!number).unwrap();
        }
        assert!((0_u32..).zip(&mut calls).all(|(number, call)| call.wait_value::<u32>().unwrap() == !number));
    });
}

#[test]
fn a_call_or_reply_of_ten_times_the_limit_fails_alone() {
    let (server, long) = (Server::bind(&name("long")).unwrap(), vec![1; 10 * (255 << 10)]);
    let client = Client::connect(&name("long")).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_refused(server.receive().unwrap().reply(&long), "at most 261120 bytes");
            server.receive().unwrap().reply(&long[..255 << 10]).unwrap();
        });
        assert_refused(client.call(&long), "at most 261120 bytes");
        assert_refused(client.call(b"reply at length"), "at most 261120 bytes");
        assert!(client.call(&long[..255 << 10]).unwrap() == long[..255 << 10]);
    });
}

#[test]
#[ignore = "takes 2 GiB"]
fn a_dropped_server_hands_over_a_gibibyte_of_replies_and_the_rest_fail() {
    const LONGEST: usize = 255 << 10;
    const FITTING: usize = (1 << 30) / (LONGEST + 1024);
    let server = Server::bind(&name("dropped")).unwrap();
    let client = Client::connect(&name("dropped")).unwrap();
    let exchange = |_| (client.start(b"").unwrap(), server.receive().unwrap());
    let (calls, requests): (Vec<_>, Vec<_>) = (0..FITTING + 100).map(exchange).unzip();
    for (number, request) in requests.into_iter().enumerate() {
        request.reply(&vec![number as u8; LONGEST]).unwrap();
    }
    drop(server);
    let mut delivered = 0;
    for (number, mut call) in calls.into_iter().enumerate() {
        match call.wait() {
            Ok(reply) if number == delivered && reply == vec![number as u8; LONGEST] => delivered += 1,
            outcome => assert_refused(outcome, "has closed"),
        }
    }
    assert!((FITTING..FITTING + 100).contains(&delivered), "{delivered}");
}
