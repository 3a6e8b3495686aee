//! What comes with a socket: a manifest across `exec`, or a parcel in a message, with any record in it.
//!
//! A record gives exactly its own bytes or a reset, and no descriptor may be left behind.

#![no_main]

use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use tollfree_fuzz::{Number, Party, Transport, leaves_no_descriptor, memory_file};
use tollfree_process::{Platform, descriptors, exec, lifecycle, platform, sandbox};
use tollfree_socket::handshake::VERSION;
use tollfree_socket::settings::Settings;
use tollfree_socket::{Guard, carrier};

/// Where a manifest lies, and the first of the numbers that its items name.
const MANIFEST: RawFd = 512;
const NUMBERS: RawFd = 100;

#[derive(Debug, Arbitrary)]
enum Input<'a> {
    Manifest { items: Vec<Item<'a>>, count: Option<u32>, length: Option<u16> },
    Parcel { transport: Transport, record: Record<'a>, is_peek: bool },
}

#[derive(Debug, Arbitrary)]
struct Item<'a> {
    number: u8,
    /// The inode, whether it is the first, the role, and the token's halves.
    words: [Number; 5],
    length: Option<Number>,
    record: Option<Record<'a>>,
}

#[derive(Debug, Arbitrary)]
struct Record<'a> {
    size: Option<Number>,
    /// The position, the kind, the peer's user and an error.
    words: [Number; 4],
    bytes: &'a [u8],
}

fn pack(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(|word| (word as u32).to_ne_bytes()).collect()
}

impl Record<'_> {
    fn size(&self) -> usize {
        self.size.map_or(self.bytes.len(), |size| size.get() as u32 as usize)
    }

    fn encode(&self) -> Vec<u8> {
        [&pack([self.size() as u64].into_iter().chain(self.words.map(Number::get))), self.bytes].concat()
    }
}

fn put_at(number: RawFd, file: impl AsFd) {
    assert_eq!(fcntl_dupfd_cloexec(file, number).unwrap().into_raw_fd(), number);
}

fn inherit(items: &[Item<'_>], count: Option<u32>, length: Option<u16>) {
    let (socket, _peer) = UnixStream::pair().unwrap();
    let files =
        [socket.try_clone().unwrap().into(), socket.into(), UnixStream::pair().unwrap().0.into(), memory_file(b"")];
    (NUMBERS..).zip(&files).for_each(|(number, file): (_, &OwnedFd)| put_at(number, file));

    let count = count.map_or(items.len() as u64, u64::from);
    let mut manifest = [&b"tollfree"[..], &pack([VERSION.into(), std::process::id().into(), count])].concat();
    let header = manifest.len();
    // A false length would make numbers of the next record's bytes, and the reader would close this process's own.
    for (index, item) in items.iter().enumerate() {
        let record = item.record.as_ref().map(Record::encode).unwrap_or_default();
        let [inode, is_first, role, low, high] = item.words.map(Number::get);
        let number = NUMBERS as u64 + u64::from(item.number) % (files.len() as u64 + 1);
        let is_last = index + 1 == items.len();
        let length = item.length.filter(|_| is_last).map_or(0, |more| more.get() % (1 << 31)) + record.len() as u64;
        manifest.extend(pack([number, inode, is_first, role, u64::MAX, low, high, length]).into_iter().chain(record));
    }
    manifest.truncate(length.map_or(usize::MAX, |length| header + usize::from(length)));
    put_at(MANIFEST, memory_file(&manifest));

    assert!(exec::inherit(|| ()));
    for number in NUMBERS..NUMBERS + files.len() as RawFd {
        // SAFETY: `put_at` gave these numbers no owner.
        unsafe { descriptors::close(number) }.unwrap();
    }
}

fn unpack(transport: Transport, record: &Record<'_>, is_peek: bool) {
    let [mut receiver, peer] = Party::pair(transport);
    let file = memory_file(&record.encode());
    let parcel = carrier::pack(receiver.socket.as_raw_fd(), &file.into()).unwrap();
    let (_socket, file) = carrier::unpack(parcel.as_fd(), is_peek).unwrap();
    assert_eq!(carrier::unpack(parcel.as_fd(), false).is_ok(), is_peek);
    let is_taken = receiver.read_record(file.raw()).is_ok();
    assert!(!is_taken || record.size() <= record.bytes.len());

    peer.lock().connection().demote(tollfree_observe::Reason::Closing);
    let _ = rustix::net::send(&peer.socket, b"next", rustix::net::SendFlags::NOSIGNAL);
    let expected = [record.bytes.get(..record.size()).unwrap_or_default(), b"next"].concat();
    let (mut got, mut buffer) = (Vec::new(), [0; 100]);
    while got.len() < expected.len() {
        match receiver.read(&mut buffer, false) {
            Ok(0) => panic!("a clean end after {} bytes", got.len()),
            Ok(count) => got.extend(&buffer[..count]),
            Err(Errno::AGAIN) => {}
            Err(_) => break,
        }
    }
    assert!(if is_taken { expected.starts_with(&got) } else { got.is_empty() }, "it read {got:?}");
}

fn start() {
    static PLATFORM: Platform = Platform {
        settings: Settings::DEFAULT,
        before_first_use: || (),
        before_filter: || (),
        sees_every_call: || true,
        before_close: |_, _| (),
    };
    platform::install(&PLATFORM);
    assert!(sandbox::admits_library(&PLATFORM.settings));
    lifecycle::activate();
    // These open what a process keeps for good.
    drop(Party::pair(Transport::Tcp));
    inherit(&[Item { number: 0, words: [Number::Small(1); 5], length: None, record: None }], None, None);
}

libfuzzer_sys::fuzz_target!(init: start(), |input: Input<'_>| {
    leaves_no_descriptor(|| match &input {
        Input::Manifest { items, count, length } => inherit(items, *count, *length),
        Input::Parcel { transport, record, is_peek } => unpack(*transport, record, *is_peek),
    });
});
