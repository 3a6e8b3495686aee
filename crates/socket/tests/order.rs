//! Whatever the two ends and the kernel do, and in whatever order, a direction's bytes are read as they were written.
//!
//! The model has no socket. Each "byte" is its own position in the stream, so any loss, repeat or swap shows at once.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use tollfree_shm::ring::{CAPACITY, Span};
use tollfree_socket::layout::Half;
use tollfree_socket::order::{Claim, Next, Receiver, Route, Sender};

const WALKS: u32 = 512;

/// What can happen at any moment, also in the middle of a read.
#[derive(Clone, Copy, Debug)]
enum Outside {
    /// The writer takes the route that it is offered. Bytes for the ring are copied, but not yet published.
    Write(usize),
    /// The writer uses the kernel although it need not.
    Spill(usize),
    /// The writer's calls return: it publishes what it copied, and counts what the kernel took.
    Return,
    /// The kernel makes bytes readable.
    Deliver(usize),
    Seal,
    /// Another holder of the reading end seals the ring, and takes up to so many of its bytes.
    Rival(usize),
}

/// What the reader does.
#[derive(Clone, Debug)]
enum Step {
    Idle(Outside),
    Invite,
    Withdraw,
    /// It reads all that has been written, so that the ring can open.
    CatchUp,
    /// A read of up to this size, with what happens after each of its looks.
    Read(usize, [Vec<Outside>; 2]),
    Seal,
}

/// Something that the walks must reach, or they prove little.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Sight {
    BothRoutes,
    FullRing,
    Reopening,
    KernelBytesAfterTheRing,
    OpeningDuringARead,
    PublishAfterWithdrawal,
    PublishAfterSeal,
    BeatenByARival,
}

#[derive(Default)]
struct Model {
    half: Half,
    sender: Sender,
    receiver: Receiver,
    buffer: Vec<usize>,
    /// The kernel's queue, of which the first `arrived` bytes can be read.
    queue: VecDeque<usize>,
    arrived: usize,
    /// Bytes that the kernel has taken in a write that has not returned.
    uncounted: usize,
    /// Bytes that are in the buffer and not published.
    copied: usize,
    /// What the kernel has taken in writes that have returned.
    counted: usize,
    is_sealed: bool,
    openings: usize,
    written: usize,
    read: usize,
    read_from_ring: usize,
    sights: BTreeSet<Sight>,
}

fn places(span: Span) -> impl Iterator<Item = usize> {
    span.pieces().flat_map(|(offset, size)| offset..offset + size)
}

impl Model {
    fn see(&mut self, sight: Sight, seen: bool) {
        self.sights.extend(seen.then_some(sight));
    }

    fn happen(&mut self, events: &[Outside]) {
        for &event in events {
            if !matches!(event, Outside::Deliver(_) | Outside::Rival(_)) {
                self.publish();
            }
            match event {
                Outside::Write(size) => self.write(size),
                Outside::Spill(size) => self.spill(size),
                Outside::Return => self.counted += std::mem::take(&mut self.uncounted),
                Outside::Deliver(size) => self.arrived = self.queue.len().min(self.arrived + size),
                Outside::Seal => {
                    self.sender.seal(&self.half);
                    self.is_sealed = true;
                }
                Outside::Rival(size) => self.read_as_rival(size),
            }
        }
    }

    fn is_reader_caught_up(&self) -> bool {
        self.uncounted == 0 && self.half.ring.count() == self.counted as i64
    }

    fn write(&mut self, size: usize) {
        match self.sender.route(&self.half).unwrap() {
            Route::Ring => {}
            Route::Invited if self.is_reader_caught_up() && self.sender.open(&self.half) => {
                self.openings += 1;
                self.see(Sight::Reopening, self.openings > 1);
            }
            _ => return self.spill(size),
        }
        let room = self.sender.room(&self.half, size).unwrap();
        if room.size() < size {
            self.see(Sight::FullRing, true);
            return self.spill(size);
        }
        places(room).zip(self.written..).for_each(|(place, byte)| self.buffer[place] = byte);
        self.copied = size;
    }

    fn publish(&mut self) {
        match std::mem::take(&mut self.copied) {
            0 => {}
            size if self.sender.publish(&self.half, size) => self.written += size,
            size => {
                self.see(if self.is_sealed { Sight::PublishAfterSeal } else { Sight::PublishAfterWithdrawal }, true);
                self.spill(size);
            }
        }
    }

    fn spill(&mut self, size: usize) {
        self.sender.close(&self.half);
        self.queue.extend(self.written..self.written + size);
        (self.written, self.uncounted) = (self.written + size, self.uncounted + size);
    }

    fn look(&mut self) -> Next {
        self.receiver.next(&self.half).unwrap()
    }

    fn read(&mut self, size: usize, meanwhile: &[Vec<Outside>; 2]) {
        let (mut next, openings) = (self.look(), self.openings);
        self.happen(&meanwhile[0]);
        if next == Next::Kernel {
            self.receiver.withdraw(&self.half);
            next = self.look();
            self.see(Sight::OpeningDuringARead, self.openings > openings && next != Next::Kernel);
            self.happen(&meanwhile[1]);
        }
        match next {
            Next::Nothing => {}
            Next::Ring(span) => {
                let bytes: Vec<_> = places(span.take(size)).map(|place| self.buffer[place]).collect();
                self.see(Sight::KernelBytesAfterTheRing, self.arrived > 0);
                if self.receiver.take(&self.half, bytes.len()) {
                    self.read_from_ring += bytes.len();
                    self.check(bytes);
                } else {
                    assert!(self.is_sealed, "the only reader lost a race");
                    self.see(Sight::BeatenByARival, true);
                }
            }
            Next::Kernel => self.read_kernel(size),
        }
        self.invite();
    }

    fn read_as_rival(&mut self, size: usize) {
        let mut rival = Receiver::take_over(&self.half);
        let span = rival.next(&self.half).unwrap().span().take(size);
        assert!(rival.take(&self.half, span.size()));
        self.check(places(span).map(|place| self.buffer[place]).collect());
        self.is_sealed = true;
    }

    fn invite(&mut self) {
        if !self.receiver.is_sealed() {
            self.receiver.invite(&self.half);
        }
    }

    fn read_kernel(&mut self, limit: usize) {
        let count = limit.min(self.arrived);
        self.arrived -= count;
        let bytes = self.queue.drain(..count).collect();
        self.check(bytes);
        self.receiver.received_from_kernel(count);
    }

    fn check(&mut self, bytes: Vec<usize>) {
        for byte in bytes {
            assert_eq!(byte, self.read, "a byte came out of order");
            self.read += 1;
        }
    }

    fn step(&mut self, step: &Step) {
        match *step {
            Step::Idle(event) => self.happen(&[event]),
            Step::Invite => self.invite(),
            Step::CatchUp => self.catch_up(),
            Step::Withdraw => self.receiver.withdraw(&self.half),
            Step::Read(size, ref meanwhile) => self.read(size, meanwhile),
            Step::Seal => {
                self.receiver.seal(&self.half);
                self.is_sealed = true;
            }
        }
    }

    /// Once everything has arrived, two reads take all: one for each stretch of the unread stream.
    fn catch_up(&mut self) {
        self.happen(&[Outside::Return, Outside::Deliver(usize::MAX / 2)]);
        (0..2).for_each(|_| self.read(usize::MAX, &Default::default()));
        assert_eq!((self.read, self.queue.len()), (self.written, 0));
    }

    fn finish(mut self) -> BTreeSet<Sight> {
        self.catch_up();
        self.see(Sight::BothRoutes, (1..self.read).contains(&self.read_from_ring));
        self.sights
    }
}

fn size() -> impl Strategy<Value = usize> + Clone {
    prop_oneof![40 => 1..40usize, 10 => 1..6000usize, 3 => CAPACITY / 2..CAPACITY + 2]
}

/// The size of a read or a delivery, which often takes all there is.
fn limit() -> impl Strategy<Value = usize> {
    prop_oneof![size(), Just(4 * CAPACITY)]
}

fn outside() -> impl Strategy<Value = Outside> {
    prop_oneof![
        4 => size().prop_map(Outside::Write),
        1 => size().prop_map(Outside::Spill),
        4 => Just(Outside::Return),
        3 => limit().prop_map(Outside::Deliver),
    ]
}

/// A step that leaves the ring usable.
fn step() -> impl Strategy<Value = Step> {
    let meanwhile = prop::array::uniform2(vec(outside(), 0..4));
    prop_oneof![
        5 => outside().prop_map(Step::Idle),
        4 => (limit(), meanwhile).prop_map(|(size, meanwhile)| Step::Read(size, meanwhile)),
        1 => Just(Step::Invite),
        1 => Just(Step::Withdraw),
        1 => Just(Step::CatchUp),
    ]
}

/// Steps, then perhaps seals, and then more steps.
fn walk() -> impl Strategy<Value = Vec<Step>> {
    let race = (limit(), size()).prop_map(|(size, rival)| Step::Read(size, [vec![Outside::Rival(rival)], vec![]]));
    let seal = prop_oneof![Just(Step::Idle(Outside::Seal)), Just(Step::Seal), race];
    (vec(step(), 0..80), vec(seal, 0..3), vec(step(), 0..20))
        .prop_map(|(open, seals, rest)| [open, seals, rest].concat())
}

#[test]
fn the_bytes_read_are_the_bytes_written() {
    let config = ProptestConfig { cases: WALKS, rng_seed: RngSeed::Fixed(1), ..Default::default() };
    let walks_with = RefCell::new(BTreeMap::new());
    let outcome = TestRunner::new(ProptestConfig { failure_persistence: None, ..config }).run(&walk(), |steps| {
        let mut model = Model { buffer: vec![0; CAPACITY], ..Model::default() };
        steps.iter().for_each(|step| model.step(step));
        model.finish().into_iter().for_each(|sight| *walks_with.borrow_mut().entry(sight).or_insert(0) += 1);
        Ok(())
    });
    outcome.unwrap();
    let walks_with = walks_with.into_inner();
    assert_eq!(walks_with.len(), Sight::BeatenByARival as usize + 1, "some case was never reached: {walks_with:?}");
    assert!(walks_with[&Sight::BothRoutes] > WALKS / 2, "{walks_with:?}");
}

#[test]
fn a_claim_survives_its_place_beside_the_head() {
    let counted = [Claim::Repeated, Claim::Discarding, Claim::Exported].map(|claim| [claim(1), claim(Claim::MOST)]);
    for &claim in [Claim::None, Claim::Asked, Claim::Resending, Claim::Exported(0)].iter().chain(counted.as_flattened())
    {
        assert_eq!((Claim::of(claim.at(u32::MAX)), claim.at(u32::MAX).position()), (claim, u32::MAX));
    }
    assert_eq!(Claim::of(Claim::Repeated(0).at(7)), Claim::None);
}
