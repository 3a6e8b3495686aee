//! Finding the far end of a TCP connection whose addresses say nothing, or that NAT has rewritten.
//!
//! Two things survive NAT: the offset of each byte, and the moment at which it crosses. On one host that moment lies inside
//! the writer's own call, a few microseconds after its start. So at each [checkpoint](super::checkpoints):
//!
//! ```text
//!   the writer                                         the reader
//!   write the checkpoint's byte
//!   listen under its offset, and when the write began  peek at the kernel's stamp on that byte; read it
//!   write again                                        read that, so the name is there by now
//!                                                      call the latest name with that offset before the stamp
//!   accept; remove the name
//!                                  both: the proof
//! ```
//!
//! Either direction will do. Where both reach a checkpoint at once, the client's goes first. A wrong match, a lost name or
//! a failed [proof](super::proof) only leaves the search to the next checkpoint. Nothing is done at `listen`, `connect` or
//! `accept`, so a short connection costs nothing, and any holder can search afresh after a hand-over.

use core::{fmt, mem};

use tollfree_observe::Reason;
use tollfree_shm::boxed::Boxed;
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};
use tollfree_sys::events::IN;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Kernel, Linux, RawFd, unix};

use super::checkpoints::{Checkpoint, Checkpoints};
use super::folder::Folder;
use super::name::{Name, TICK};
use super::packet::{self, Arrival};
use super::place::{Place, keep_stranger};
use super::proof::{Clue, Failure, Proof};
use crate::budget;
use crate::internal_fds::InternalFds;
use crate::kind::TcpCounts;
use crate::settings::Settings;
use crate::state::{Direction, Role};
use crate::stranger;

/// A peer whose quickest round trip took longer is probably on another host, and is looked for only at major checkpoints.
const NEAR: Nanos = 250 * MICRO;
/// After this many of those in vain, the search is given up.
const MOST_FAR_MISSES: u8 = 2;
/// The reader looks back from its stamp by this many ticks.
const TICKS: u64 = 16;
/// It does so after this many reads of later bytes. The first may still belong to the same write.
const LATER_READS: u8 = 2;
/// A name stays for at least this many calls and this long, unless the next checkpoint comes first.
const LISTENING_CALLS: u32 = 32;
const LISTENING_TIME: Nanos = 20 * MILLI;
/// A proof is given up after this many calls.
const PROVING_CALLS: u32 = 8192;
/// After so many calls, a listener or a proof is attended to only at every `STRIDE`th.
const EAGER_LISTENING: u32 = 8;
const EAGER_PROVING: u32 = 512;
const STRIDE: u32 = 8;

/// One end's search.
pub(crate) struct Search {
    role: Role,
    /// Whether the names are in the folder, and not abstract.
    uses_folder: bool,
    is_near: bool,
    is_stamping: bool,
    /// Whether a checkpoint has passed without a meeting. The first such may only have come before the peer was busy.
    has_missed: bool,
    far_misses: u8,
    failed_proofs: u8,
    /// By direction.
    streams: [Checkpoints; 2],
    /// About the most that the next read will take.
    reach: u64,
    /// When the write in progress began, or zero.
    write_began: Nanos,
    sample: Option<Sample>,
    stage: Stage,
    /// The calls since the stage began.
    calls: u32,
}

/// The arrival of a checkpoint's byte.
#[derive(Clone, Copy)]
struct Sample {
    checkpoint: Checkpoint,
    time: Nanos,
    /// The offset after all that had arrived by then, and how many reads have gone beyond it.
    end: u64,
    later_reads: u8,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Listening {
        listener: Owned,
        name: Name,
        began: Nanos,
        ended: Nanos,
    },
    Proving(Owned, Boxed<Proof>),
}

/// A meeting socket whose other end is the connection's peer.
pub(crate) struct Proven {
    pub socket: Owned,
    pub has_called: bool,
}

impl fmt::Debug for Search {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Search").field("streams", &self.streams).finish_non_exhaustive()
    }
}

impl Search {
    /// Begins one. `None` means that the socket is closing, or that its counts would not stand still.
    pub fn begin(socket: RawFd, role: Role, uses_folder: bool) -> Option<Self> {
        let (counts, read) = TcpCounts::with_position(&Linux, socket)?;
        let stream = |position: i64, segments| Checkpoints::new(position as u64, segments);
        Some(Self {
            role,
            uses_folder,
            is_near: counts.min_rtt <= NEAR,
            is_stamping: false,
            has_missed: false,
            far_misses: 0,
            failed_proofs: 0,
            streams: [stream(read, counts.data_segments_in), stream(counts.written, counts.data_segments_out)],
            reach: 0,
            write_began: 0,
            sample: None,
            stage: Stage::Idle,
            calls: 0,
        })
    }

    /// Whether it has a descriptor open.
    pub fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Idle)
    }

    /// Whether the peer is taken to be on another host.
    pub fn is_hopeless(&self) -> bool {
        self.far_misses >= MOST_FAR_MISSES
    }

    /// Why the connection is still in the kernel.
    pub fn reason(&self) -> Reason {
        match (self.failed_proofs, self.uses_folder) {
            (1.., _) => Reason::Unproven,
            (0, true) => Reason::NotFound,
            (0, false) => Reason::NotLocal,
        }
    }

    fn proof(&mut self) -> Option<&mut Proof> {
        if let Stage::Proving(_, proof) = &mut self.stage { Some(proof.get_mut()) } else { None }
    }

    fn incoming(&self) -> &Checkpoints {
        &self.streams[Direction::In as usize]
    }

    /// Whether a checkpoint is worth its cost.
    fn is_wanted(&self, checkpoint: Checkpoint) -> bool {
        checkpoint.is_major || (self.is_near && (!self.has_missed || budget::may_search_freely()))
    }

    fn charge(&mut self, has_met: bool) {
        self.far_misses = if has_met || self.is_near { 0 } else { self.far_misses.saturating_add(1) };
        if has_met || mem::replace(&mut self.has_missed, true) {
            budget::charge_search(has_met);
        }
    }

    /// Call this just before a write. During a proof it spins.
    pub fn before_write(&mut self) {
        match self.proof() {
            Some(proof) => proof.before_write(),
            None => self.write_began = clock::wall_now(),
        }
    }

    /// Whether [`note_arrival`](Self::note_arrival) should come before the next read.
    pub fn wants_arrival(&self) -> bool {
        match &self.stage {
            Stage::Proving(_, proof) => proof.get().wants_arrival(self.incoming().position()),
            Stage::Listening { .. } if self.role == Role::Client => false,
            _ => {
                let (checkpoint, distance) = self.incoming().next();
                distance < 2 * self.reach && self.sample.is_none() && self.is_wanted(checkpoint)
            }
        }
    }

    /// Looks at the receive queue, which holds this many bytes. No other thread may be in a read.
    pub fn note_arrival(&mut self, socket: RawFd, queued: usize) {
        let (position, (checkpoint, distance)) = (self.incoming().position(), self.incoming().next());
        if let Some(proof) = self.proof() {
            packet::peek_arrival(socket, queued).into_iter().for_each(|arrival| proof.note_arrival(position, arrival));
        } else if distance < queued as u64 {
            let sample =
                |Arrival { time, .. }| Sample { checkpoint, time, end: position + queued as u64, later_reads: 0 };
            self.sample = packet::peek_arrival(socket, distance as usize + 1).map(sample);
        }
    }

    /// Whether [`start_stamping`](Self::start_stamping) has yet to be called.
    pub fn needs_stamping(&self) -> bool {
        !self.is_stamping
    }

    /// No other thread may be in a read.
    pub fn start_stamping(&mut self, socket: RawFd) {
        self.is_stamping = true;
        packet::start_stamping(socket);
    }

    /// Counts a call that has moved bytes, and takes whatever steps are due unless `fds` is `None`.
    pub fn after_call(
        &mut self,
        socket: RawFd,
        (direction, count): (Direction, u64),
        settings: &Settings<'_>,
        fds: Option<&impl InternalFds>,
    ) -> Option<Proven> {
        let stream = &mut self.streams[direction as usize];
        let (start, passed) = (stream.position(), stream.advance(count, self.failed_proofs));
        let began = if direction == Direction::Out { mem::take(&mut self.write_began) } else { 0 };
        let write = passed
            .filter(|&passed| began != 0 && self.is_wanted(passed))
            .map(|checkpoint| (checkpoint, began, clock::wall_now()));
        match (direction, self.proof()) {
            (Direction::Out, Some(proof)) => proof.after_write(start, count),
            (Direction::In, Some(proof)) => proof.after_read(),
            _ => {}
        }
        let ripe = if direction == Direction::In { self.after_read(count) } else { None };
        let ripe = ripe.filter(|sample| self.is_wanted(sample.checkpoint));
        if passed.is_some() {
            self.aim(socket, direction);
        }
        let fds = fds?;
        self.calls = self.calls.saturating_add(1);
        self.accept(settings, fds, write.is_some());
        match (&self.stage, ripe, write) {
            (Stage::Proving(..), ..) => return self.prove(settings, fds),
            (Stage::Listening { .. }, Some(_), _) if self.role == Role::Client => {}
            (_, Some(sample), _) => self.call(sample, settings, fds),
            (_, _, Some(write)) if self.role == Role::Client || self.sample.is_none() => {
                self.listen(write, settings, fds)
            }
            _ => {}
        }
        None
    }

    /// Returns the sample once its writer has had the time to listen.
    fn after_read(&mut self, count: u64) -> Option<Sample> {
        self.reach = count.max(self.reach - self.reach / 4);
        let position = self.incoming().position();
        self.sample.take_if(|sample| {
            sample.later_reads += u8::from(position > sample.end);
            sample.later_reads >= LATER_READS
        })
    }

    /// Chooses the next checkpoint. The kernel's count mends the position, if a call went uncounted.
    fn aim(&mut self, socket: RawFd, direction: Direction) {
        let (counts, stream) = (TcpCounts::with_position(&Linux, socket), &mut self.streams[direction as usize]);
        let Some((counts, read)) = counts else { return stream.aim(stream.position()) };
        stream.aim(if direction == Direction::In { read } else { counts.written } as u64);
        self.is_near = counts.min_rtt <= NEAR;
    }

    fn place(&self, settings: &Settings<'_>) -> Option<Place> {
        if self.uses_folder { Folder::chosen_by(settings).ok().map(Place::Folder) } else { Some(Place::Namespace) }
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.calls) = (stage, 0);
    }

    fn listen(
        &mut self,
        (checkpoint, began, ended): (Checkpoint, Nanos, Nanos),
        settings: &Settings<'_>,
        fds: &impl InternalFds,
    ) {
        self.stop(settings, fds);
        let name = Name::Tcp { writer: self.role, checkpoint: checkpoint.offset, tick: began / TICK };
        if let Some(listener) = self.place(settings).and_then(|place| place.listen(name, fds).ok()) {
            self.enter(Stage::Listening { listener, name, began, ended });
        }
    }

    fn call(&mut self, Sample { checkpoint, time, .. }: Sample, settings: &Settings<'_>, fds: &impl InternalFds) {
        let writer = if self.role == Role::Client { Role::Server } else { Role::Client };
        let names = (0..TICKS).map(|back| Name::Tcp {
            writer,
            checkpoint: checkpoint.offset,
            tick: (time / TICK).wrapping_sub(back),
        });
        let socket = self.place(settings).and_then(|place| place.call(names, false, fds));
        self.charge(socket.is_some());
        if let Some(socket) = socket {
            self.meet(socket, Clue::Arrival(time), settings, fds);
        }
    }

    /// Takes a caller if one is due to be looked for, and gives the name up once its time is over.
    fn accept(&mut self, settings: &Settings<'_>, fds: &impl InternalFds, is_last_chance: bool) {
        let Stage::Listening { ref listener, began, ended, .. } = self.stage else { return };
        if self.calls > EAGER_LISTENING && !self.calls.is_multiple_of(STRIDE) && !is_last_chance {
            return;
        }
        // An `accept` that finds nobody costs several times as much as a `poll`.
        let caller = (Linux.poll([(listener.raw(), IN)], 0) != [0]).then(|| unix::accept(listener).ok()).flatten();
        if let Some(socket) = caller.and_then(|caller| keep_stranger(caller, fds)) {
            self.charge(true);
            self.meet(socket, Clue::Write { began, ended }, settings, fds);
        } else if is_last_chance
            || (self.calls >= LISTENING_CALLS && clock::wall_now().abs_diff(ended) > LISTENING_TIME)
        {
            self.charge(false);
            self.stop(settings, fds);
        }
    }

    fn meet(&mut self, socket: Owned, clue: Clue, settings: &Settings<'_>, fds: &impl InternalFds) {
        self.stop(settings, fds);
        if let Some(proof) = Proof::begin(&socket, clue, self.failed_proofs.into()).and_then(|it| Boxed::new(it).ok()) {
            self.sample = None;
            self.enter(Stage::Proving(socket, proof));
        } else {
            stranger::discard_with(socket, |socket| fds.close_fd(socket));
        }
    }

    fn prove(&mut self, settings: &Settings<'_>, fds: &impl InternalFds) -> Option<Proven> {
        let Stage::Proving(socket, proof) = &mut self.stage else { return None };
        let proof =
            Some(proof.get_mut()).filter(|_| self.calls <= EAGER_PROVING || self.calls.is_multiple_of(STRIDE))?;
        let (outcome, has_called) = (proof.advance(socket), proof.has_called());
        let failure = match outcome {
            Ok(true) => {
                let Stage::Proving(socket, _) = mem::take(&mut self.stage) else { return None };
                return Some(Proven { socket, has_called });
            }
            Ok(false) if self.calls < PROVING_CALLS => return None,
            Ok(false) => proof.failure(),
            Err(failure) => failure,
        };
        self.failed_proofs = self.failed_proofs.saturating_add((failure == Failure::Unproven).into());
        self.stop(settings, fds);
        None
    }

    /// Removes its name, and hangs up on whoever it has met.
    pub fn stop(&mut self, settings: &Settings<'_>, fds: &impl InternalFds) {
        match mem::take(&mut self.stage) {
            Stage::Idle => {}
            Stage::Listening { listener, name, .. } => {
                self.place(settings).inspect(|place| place.remove(name));
                stranger::turn_away(&listener);
                fds.close_fd(listener);
            }
            Stage::Proving(socket, _) => stranger::discard_with(socket, |socket| fds.close_fd(socket)),
        }
    }

    /// Closes its descriptor, and tells nobody.
    pub fn forget(self, fds: &impl InternalFds) {
        if let Stage::Listening { listener: fd, .. } | Stage::Proving(fd, _) = self.stage {
            fds.close_fd(fd);
        }
    }
}
