//! What a gateway takes in: any messages on a link, any request, and any updates to a channel whose program writes any word.
//!
//! It sends only sound frames, starts no circuit that no program has asked for, and collects no more than it has room for.

#![no_main]

use std::cell::RefCell;
use std::fs;
use std::os::fd::AsFd;
use std::path::Path;

use arbitrary::Arbitrary;
use tollfree_fuzz::{Length, Number, Scribble, pattern};
use tollfree_gateway::frame::{Frame, LONGEST_MESSAGE, VERSION};
use tollfree_gateway::{Config, Gateway};
use tollfree_socket::gateway::mirror::{Mirror, Update};
use tollfree_socket::gateway::request::Request;
use tollfree_socket::layout::Channel;
use tollfree_socket::rendezvous::folder::Folder;
use tollfree_sys::Linux;
use tollfree_sys::clock::{MILLI, SECOND};

#[derive(Debug, Arbitrary)]
enum Input<'a> {
    Link { leads: bool, greets: bool, messages: Vec<&'a [u8]> },
    Channel(Vec<Step>),
}

#[derive(Debug, Arbitrary)]
enum Step {
    /// Changes to the last update that was collected, and how many bytes come with it.
    Apply {
        flags: u32,
        signs: u8,
        numbers: [Option<Number>; 4],
        length: Option<u16>,
    },
    Collect(Length),
    Scribble {
        line: u8,
        word: u8,
        scribble: Scribble,
    },
    Restart(Number),
    /// A new gateway takes the channel up.
    Resume,
    Advance,
    GiveBack,
    Drain,
    HangUp,
    GiveUp,
    Trim,
}

fn start() -> Gateway {
    // The fuzzer never returns, so a temporary folder would be left behind.
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/rendezvous");
    fs::create_dir_all(&path).unwrap();
    let [listen, peer] = ["10.0.0.1:1", "10.0.0.2:1"].map(|address| address.parse().unwrap());
    let (folder, peers) = (Folder::open(&path).unwrap(), vec![peer]);
    Gateway::new(Config { listen, peers, folder, timeout: SECOND, always: true, max_connections: 8 }, String::new())
        .unwrap()
}

fn converse(gateway: &mut Gateway, leads: bool, greets: bool, messages: &[&[u8]]) {
    let mut hello = Vec::new();
    Frame::Hello(VERSION, false).append_to(&mut hello);
    gateway.link_made(0, leads, 0);
    for message in greets.then_some(&hello[..]).iter().chain(messages) {
        let _ = Request::decode(&[b"tollfree", *message].concat());
        if gateway.receive(0, message, 0).is_err() {
            break;
        }
        gateway.transmit(0, 0, |mut sent| {
            assert!(sent.len() <= LONGEST_MESSAGE);
            while !sent.is_empty() {
                assert!(!matches!(Frame::take(&mut sent).unwrap().0, Frame::Start(..) | Frame::Update(..)));
            }
            true
        });
    }
}

fn mirror(steps: Vec<Step>) {
    let (channel, file) = Channel::create(c"fuzz").unwrap();
    let (mut mirror, mut update, mut now) = (Mirror::new(channel, 1, SECOND), Update::default(), 0);
    mirror.restart(0);
    for step in steps {
        now += 5 * MILLI;
        match step {
            Step::Apply { flags, signs, numbers, length } => {
                let [head, resent, count, grant] = numbers.map(|number| number.map_or(0, Number::get));
                (update.flags, update.signs) = (flags, signs.into());
                (update.head, update.resent) = (update.head ^ head as u32, update.resent ^ resent as u32);
                (update.count, update.grant) = (update.count ^ count as i64, update.grant ^ grant as i64);
                mirror.apply(update, pattern(0, length.map_or(0, usize::from)), now);
            }
            Step::Collect(room) => {
                let (collected, pieces) = mirror.collect(now, room.get());
                assert!(pieces[0].size() + pieces[1].size() <= room.get());
                pieces.iter().for_each(|piece| piece.read(&mut vec![0; piece.size()]));
                update = collected;
            }
            Step::Scribble { line, word, scribble } => {
                scribble.apply(&file, usize::from(line % 16) * 128 + usize::from(word % 16) * 4);
            }
            Step::Restart(arrived) => mirror.restart(arrived.get() as u32),
            Step::Resume => mirror = Mirror::resume(Channel::open(file.as_fd(), 0).unwrap(), SECOND),
            Step::Advance => mirror.advance(now),
            Step::GiveBack => mirror.give_back(),
            Step::Drain => mirror.drain(),
            Step::HangUp => mirror.note_hung_up(),
            Step::GiveUp => mirror.give_up(),
            Step::Trim => mirror.trim(&Linux),
        }
        let _ = (mirror.has_news(true), mirror.take_wakeup(&Linux));
    }
}

thread_local!(static GATEWAY: RefCell<Gateway> = RefCell::new(start()));

libfuzzer_sys::fuzz_target!(|input: Input<'_>| match input {
    Input::Link { leads, greets, messages } => GATEWAY.with_borrow_mut(|it| converse(it, leads, greets, &messages)),
    Input::Channel(steps) => mirror(steps),
});
