//! RPC frames on a link whose other side may write any word, and the values in their bodies.
//!
//! Until it does, each frame must come out as it went in. Afterwards, none may be longer than the limit.

#![no_main]

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;

use arbitrary::Arbitrary;
use tollfree_fuzz::{Length, Scribble, pattern};
use tollfree_rma::rpc::{Extent, Message};
use tollfree_rma_protocol::link::Link;
use tollfree_rma_protocol::record::Frame;
use tollfree_shm::ring::{Consumer, Producer};
use tollfree_sys::arch::MAX_PAGE_SIZE;

#[derive(Debug, Arbitrary)]
enum Step<'a> {
    Send { call: u64, failed: bool, body: &'a [u8], trailer: &'a [u8] },
    SendLong(Length),
    Take,
    ScribbleHeader(u8, Scribble),
    ScribbleFrames(u16, Scribble),
}

/// Has each shape that a peer could make deep or large.
#[derive(serde::Deserialize)]
#[expect(dead_code, reason = "only its decoding matters")]
enum Value<'a> {
    Nested(Box<Self>),
    List(Vec<Self>),
    Map(BTreeMap<String, Self>),
    Borrowed(&'a str, &'a [u8]),
    Numbers(u128, i64, f64, char, Option<bool>),
    Extent(Extent),
    #[serde(alias = "Alias")]
    Named {
        #[serde(alias = "alias")]
        first: u8,
        second: u16,
    },
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step<'_>>| {
    let (writer, [file, socket]) = Link::create().unwrap();
    let reader = Link::open(file.as_fd(), socket).unwrap();
    let (mut producer, mut consumer, mut sent, mut is_honest) =
        (Producer::default(), Consumer::default(), VecDeque::new(), true);

    for step in steps {
        let mut send = |call, failed, body: &[u8], trailer: &[u8]| {
            let trailer = &trailer[..trailer.len().min(Frame::MAX_TRAILER)];
            let frame = Frame { call, length: body.len(), trailer: trailer.len(), failed };
            let Some(room) = writer.room_for_record(&mut producer, frame.size())? else { return Ok(()) };
            frame.payload(room).write(&[body, trailer].concat());
            frame.write(room);
            writer.publish_record(&mut producer, room, frame.used()).map(|_| sent.push_back((frame, body.to_vec())))
        };
        match step {
            Step::Send { call, failed, body, trailer } => {
                assert!(send(call, failed, body, trailer).is_ok() || !is_honest);
            }
            Step::SendLong(length) => {
                let body = pattern(length.get(), length.get().min(Frame::MOST));
                assert!(send(0, false, body, &[]).is_ok() || !is_honest);
            }
            Step::Take => {
                let taken = Message::take(&reader, &mut consumer);
                if let Ok(Some(message)) = &taken {
                    assert!(message.body().len() == message.frame.length && message.frame.length <= Frame::MOST);
                    let _ = message.value::<Value>();
                }
                let taken = taken.map(|taken| taken.map(|message| (message.frame, message.into_body())));
                assert!(!is_honest || taken == Ok(sent.pop_front()), "a frame has changed");
            }
            Step::ScribbleHeader(word, scribble) => {
                scribble.apply(&file, 4 * usize::from(word));
                is_honest = false;
            }
            Step::ScribbleFrames(word, scribble) => {
                scribble.apply(&file, MAX_PAGE_SIZE + 4 * usize::from(word));
                is_honest = false;
            }
        }
    }
});
