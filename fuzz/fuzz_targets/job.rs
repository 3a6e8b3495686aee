//! What another node of a job sends: records on its link, calls to the registry and to a space's manager, and diffs.
//!
//! Nothing may be written outside a receive's buffer or a diff's page, and a true diff must bring its page across.

#![no_main]
#![allow(dead_code, unused_imports, reason = "the crate's own files are compiled in, to reach what it keeps private")]

#[path = "../../crates/job/src/cause.rs"]
mod cause;
#[path = "../../crates/job/src/engine/mod.rs"]
mod engine;
#[path = "../../crates/job/src/registry.rs"]
mod registry;
#[path = "../../crates/job/src/service.rs"]
mod service;
#[path = "../../crates/job/src/space"]
mod space {
    pub mod diff;
    pub mod manager;
    mod notices;
}
#[path = "../../crates/job/src/words.rs"]
mod words;

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use tollfree_fuzz::{Length, Number, pattern};
use tollfree_rma::port::{Line, Port};
use tollfree_rma::rpc::{Client, Server};
use tollfree_rma::{Access, Region};
use tollfree_shm::ring::Producer;
use tollfree_shm::window::Window;

use engine::state::{Engine, Label, Pattern};
use service::Handler;
use space::diff;

/// The kind of record that names memory for its receiver to write. The peer is this process, so it gets none.
const HELP: u8 = 6;
const GUARD: u8 = 0xa5;

#[derive(Debug, Arbitrary)]
enum Input<'a> {
    Link(Vec<Step<'a>>),
    Calls(Vec<(bool, Vec<Number>, &'a [u8])>),
    Diff { changes: Vec<(u16, u8)>, forged: &'a [u8] },
}

#[derive(Debug, Arbitrary)]
enum Step<'a> {
    Record { kind: u8, length: Option<Number>, words: [Number; 3], body: Vec<Number>, rest: &'a [u8] },
    Send([Number; 3], Length),
    Receive { label: [Number; 3], is_from_any: bool, is_any_tag: bool, room: Length },
    GiveUp(u8),
    Progress,
}

fn label(words: [Number; 3]) -> Label {
    let [context, tag, signature] = words.map(Number::get);
    Label { context, tag, signature }
}

fn pack(numbers: &[Number], rest: &[u8]) -> Vec<u8> {
    [&words::pack(&Vec::from_iter(numbers.iter().map(|number| number.get()))), rest].concat()
}

fn drive(steps: Vec<Step<'_>>) {
    // The buffers outlive the engine.
    let mut buffers = Vec::new();
    let ([near, far], mut engine) =
        (Line::pair().unwrap(), Engine::new(0, None, Port::new().unwrap(), Box::new(|_, _| ())));
    engine.attach(1, near).unwrap();
    let (mut producer, mut started) = (Producer::default(), Vec::new());
    for step in steps {
        match step {
            Step::Record { kind, length, words: [first, second, third], body, rest } => {
                let (kind, body) = (kind % 12, pack(&body, rest));
                let head = u64::from(kind) | length.map_or(body.len() as u64, Number::get) << 32;
                let third = if kind == HELP { 1 << 63 } else { third.get() };
                let mut record = [words::pack(&[head, first.get(), second.get(), third]), body].concat();
                record.resize(record.len().next_multiple_of(8).max(48), 0);
                if let Ok(Some(room)) = far.link().room_for_record(&mut producer, record.len()) {
                    room.write(&record);
                    let _ = far.link().publish_record(&mut producer, room, record.len());
                }
                // A false length would make a `Help` of other bytes.
                if length.is_some() {
                    break;
                }
            }
            Step::Send(words, length) => {
                // SAFETY: the bytes are static.
                started
                    .extend(unsafe { engine.send(1, label(words), pattern(0, length.get() % 100_000)) }.ok().flatten());
            }
            Step::Receive { label: words, is_from_any, is_any_tag, room } => {
                let wanted = Pattern { from: (!is_from_any).then_some(1), label: label(words), is_any_tag };
                let mut buffer = vec![GUARD; room.get() + 8];
                // SAFETY: the buffer stays where it is, unused, until the engine has gone.
                started.extend(unsafe { engine.receive(wanted, &raw mut buffer[..room.get()]) });
                buffers.push(buffer);
            }
            Step::GiveUp(index) => {
                if started.get(usize::from(index)).is_some_and(|&op| engine.give_up(op).is_some()) {
                    started.remove(index.into());
                }
            }
            Step::Progress => engine.tick(),
        }
    }
    engine.tick();
    drop(engine);
    assert!(buffers.iter().all(|buffer| buffer.ends_with(&[GUARD; 8])));
}

fn call(calls: &[(bool, Vec<Number>, &[u8])]) {
    static NAME: LazyLock<String> = LazyLock::new(|| format!("fuzz-job-{}", std::process::id()));
    static SERVER: LazyLock<Server> = LazyLock::new(|| Server::bind(&NAME).unwrap());
    static CLIENT: LazyLock<Client> = LazyLock::new(|| Client::connect(&NAME).unwrap());
    let manager = space::manager::Manager::new(vec![4, 5], Region::new(8192, Access::ReadWrite).unwrap());
    let (server, mut registry, mut started) = (&*SERVER, registry::Registry::new(3, None), Vec::new());
    for (is_for_registry, numbers, rest) in calls.iter().take(16) {
        started.push(CLIENT.start(&[]).unwrap());
        let (request, body) = (server.receive().unwrap(), pack(numbers, rest));
        let _ = if *is_for_registry { registry.enter(request, &body) } else { manager.serve(request, &body) };
        let _ = (registry::read_roll(rest), cause::Cause::decode(&body));
    }
    drop((manager, registry));
    started.iter_mut().for_each(|call| drop(call.wait()));
}

fn apply(changes: &[(u16, u8)], forged: &[u8]) {
    const PAGE: usize = 4096;
    let (twin, mut encoded) = (pattern(0, PAGE), Vec::new());
    let (mut page, mut home) = (twin.to_vec(), [twin, &[GUARD; 8]].concat());
    changes.iter().for_each(|&(place, byte)| page[usize::from(place) % PAGE] = byte);
    diff::encode(&page, twin, &mut encoded);
    diff::apply(&encoded, Window::over(&mut home[..PAGE])).unwrap();
    assert!(home[..PAGE] == page);
    let _ = diff::apply(forged, Window::over(&mut home[..PAGE]));
    assert_eq!(home[PAGE..], [GUARD; 8]);
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| match input {
    Input::Link(steps) => drive(steps),
    Input::Calls(calls) => call(&calls),
    Input::Diff { changes, forged } => apply(&changes, forged),
});
