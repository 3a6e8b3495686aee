//! The importing end of a region's circuit: a queue of transfers, which are issued and end in order.
//!
//! A short send is `Put`s and a last frame that counts. A short fetch is `Get`s, and likewise. The responder's `Done`
//! says how many have taken effect.
//!
//! A long transfer goes **direct**, by writes or reads on the program's own buffer. The responder never sees those
//! bytes, so they must not overtake a message that it has still to apply, or miss a redirection:
//!
//! - A send needs a `Grant`, which is refused for a region that redirects. The `Ask` must have followed both its
//!   submission and every frame that moved bytes or notified before it. So queued sends ask ahead, and then follow each
//!   other without a pause. One that has to wait sends its first piece as a message meanwhile. Its last frame follows
//!   the writes, and so finds them landed.
//! - A fetch starts only when every earlier transfer has ended, and nothing follows until its reads have.
//!
//! On a datagram path nothing follows anything by itself. There a direct transfer's last frame waits until its reads or
//! writes have completed, and that holds back all later transfers.

#![allow(unsafe_code)] // Transfers point at the program's buffers.

use std::collections::VecDeque;
use std::rc::Rc;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use tollfree_rma_protocol::link::Fault;
use tollfree_rma_protocol::update::{self, Update};

use crate::cache::Pinned;
use crate::provider::objects::{Operation, Place, Posting, Registration, rights};
use crate::resources::Resources;
use crate::responder::QUEUE;
use crate::status::{Need, Status};
use crate::transport::Transport;
use crate::wire::{BODY, Head, Kind};

/// A transfer of this many bytes is worth the round trip that it takes to go direct.
pub const LONG: usize = 256 << 10;
/// The most that one read or write moves, and how many may be under way. Other frames can pass between them.
pub const STRIDE: usize = 1 << 20;
pub const STRIDES: usize = 4;
/// The most bytes that `Get`s may have asked for and not had.
pub const WINDOW: usize = 1 << 20;
/// The most transfers that may be under way, and the most that recalled ones may hold in copies.
const TRANSFERS: usize = 1024;
const COPIES: usize = 64 << 20;

/// Which way a transfer's bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the region.
    Send,
    /// To the region, with a notification that carries this word.
    Notify(u64),
    /// From the region.
    Fetch,
    /// From a word of the region, as it was before this change.
    Update(Update),
}

impl Direction {
    fn fills_buffer(self) -> bool {
        matches!(self, Self::Fetch | Self::Update(_))
    }
}

/// Bytes to move between the program's buffer and a region.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Which way.
    pub direction: Direction,
    /// Where in the region.
    pub offset: usize,
    /// The buffer.
    pub buffer: *mut [u8],
    /// Whether the provider may be lent the buffer itself, so that recalling it may have to wait.
    pub may_lend: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Undecided,
    Messages,
    /// It waits for its `Grant`, and has sent its first piece.
    Asked,
    Direct,
}

struct Entry {
    transfer: Transfer,
    method: Method,
    /// How many `Grant`s must have come before it writes.
    grants: u64,
    /// How many of its bytes have been sent, or asked for.
    issued: usize,
    /// Set once the program has its buffer back. For a send, it ends with the bytes that are not issued.
    copy: Option<Vec<u8>>,
}

/// The one transfer whose buffer the provider has.
struct Loan {
    number: u64,
    pinned: Rc<Pinned<Registration>>,
    is_fetch: bool,
    strides: usize,
}

pub struct Requester {
    id: u32,
    status: Arc<Status>,
    /// The region, for as long as going direct is an option.
    source: Option<Place>,
    target: Option<Place>,
    /// The first has the number `done`, and the first `issued` have sent their last frame.
    entries: VecDeque<Entry>,
    done: u64,
    issued: usize,
    /// How many the responder has counted.
    confirmed: u64,
    /// The `Data` to come: its transfer, its place in the buffer and its length.
    expected: VecDeque<(u64, usize, usize)>,
    expected_bytes: usize,
    /// How many `Ask`s have gone, and how many `Grant`s have come.
    asks: u64,
    grants: u64,
    /// How many `Grant`s show that the responder has applied every frame that a write must not overtake.
    barrier: u64,
    /// The number and the `grants` of the last send that may go direct.
    last_long: Option<(u64, u64)>,
    loan: Option<Loan>,
    notified: u64,
    taken: u64,
    copies: usize,
    over: Option<Fault>,
    /// Whether the program has dropped its handle.
    pub is_orphan: bool,
}

impl Entry {
    fn len(&self) -> usize {
        self.transfer.buffer.len()
    }

    fn at(&self, index: usize) -> *mut u8 {
        self.transfer.buffer.cast::<u8>().wrapping_add(index)
    }

    /// The bytes of a send that are not issued yet.
    fn rest(&self) -> &[u8] {
        let count = self.len() - self.issued;
        match &self.copy {
            Some(copy) => &copy[copy.len() - count..],
            // SAFETY: it is not recalled, so whoever submitted it keeps the buffer readable.
            None => unsafe { slice::from_raw_parts(self.at(self.issued), count) },
        }
    }
}

impl Requester {
    pub fn new(id: u32, status: Arc<Status>, place: Option<Place>) -> Self {
        Self {
            id,
            status,
            source: place,
            target: place,
            entries: VecDeque::new(),
            done: 0,
            issued: 0,
            confirmed: 0,
            expected: VecDeque::new(),
            expected_bytes: 0,
            asks: 0,
            grants: 0,
            barrier: 0,
            last_long: None,
            loan: None,
            notified: 0,
            taken: 0,
            copies: 0,
            over: None,
            is_orphan: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.entries.is_empty()
    }

    /// Queues a transfer, and returns its number. `None` if there is no room yet.
    ///
    /// # Safety
    ///
    /// As for [`Circuit::submit`](crate::Circuit::submit).
    pub unsafe fn submit(&mut self, transfer: Transfer) -> Option<u64> {
        let notifies = matches!(transfer.direction, Direction::Notify(_));
        if self.entries.len() >= TRANSFERS || self.copies > COPIES || (notifies && self.notified - self.taken >= QUEUE)
        {
            return None;
        }
        self.notified += u64::from(notifies);
        let method = if transfer.buffer.len() >= LONG { Method::Undecided } else { Method::Messages };
        let (number, grants) = (self.done + self.entries.len() as u64, self.asks + 1);
        if method == Method::Undecided && transfer.may_lend && transfer.direction != Direction::Fetch {
            self.last_long = Some((number, grants));
        }
        self.entries.push_back(Entry { transfer, method, grants, issued: 0, copy: None });
        Some(number)
    }

    /// The transfer with this number, unless it has ended or been recalled.
    fn unrecalled(&mut self, number: u64) -> Option<&mut Entry> {
        self.entries.get_mut(number.checked_sub(self.done)? as usize).filter(|entry| entry.copy.is_none())
    }

    /// The bytes that a send has still to take from the program's buffer.
    pub fn unsent(&mut self, number: u64) -> Option<*const [u8]> {
        let entry = self.unrecalled(number).filter(|entry| !entry.transfer.direction.fills_buffer())?;
        (entry.issued < entry.len()).then(|| std::ptr::from_ref(entry.rest()))
    }

    /// Makes a transfer independent of its buffer. Returns whether the provider has let go of that too.
    ///
    /// `copy` must hold what [`unsent`](Self::unsent) gave at some earlier time. It is taken if it is needed.
    pub fn recall(&mut self, number: u64, copy: &mut Vec<u8>) -> bool {
        if let Some(entry) = self.unrecalled(number) {
            if entry.transfer.direction.fills_buffer() {
                entry.issued = entry.len();
            }
            let copy = if entry.issued < entry.len() { std::mem::take(copy) } else { Vec::new() };
            let size = copy.len();
            (entry.copy, entry.transfer.may_lend) = (Some(copy), false);
            if entry.method == Method::Direct {
                entry.method = Method::Messages;
            }
            self.copies += size;
            self.end_loan();
        }
        self.loan.as_ref().is_none_or(|loan| loan.number != number)
    }

    /// Ends the loan if none of its strides is under way, and no more will be.
    fn end_loan(&mut self) {
        let goes_on =
            self.over.is_none() && self.entries.get(self.issued).is_some_and(|entry| entry.method == Method::Direct);
        if self.loan.take_if(|loan| loan.strides == 0 && !goes_on).is_some() {
            self.publish_done();
        }
    }

    /// Takes the completion of a read or a write.
    ///
    /// # Safety
    ///
    /// The provider must have reported it. The program may get its buffer back.
    pub unsafe fn moved(&mut self) {
        if let Some(loan) = &mut self.loan {
            loan.strides -= 1;
        }
        self.end_loan();
    }

    /// Shows the program the transfers that have ended.
    fn publish_done(&mut self) {
        let end = self.loan.as_ref().map_or(self.confirmed, |loan| loan.number.min(self.confirmed));
        let count = (end - self.done) as usize;
        self.copies -= self.entries.drain(..count).filter_map(|entry| entry.copy).map(|copy| copy.len()).sum::<usize>();
        (self.done, self.issued) = (end, self.issued - count);
        // Release: pairs with `Circuit::outcome`, after which the program uses the buffers again.
        self.status.done.store(end, Release);
        (self.status.waker)();
    }

    /// Fails every transfer that is not known to have succeeded.
    ///
    /// # Safety
    ///
    /// The provider must have let go of the loan, whose buffer goes back to the program.
    pub unsafe fn fail(&mut self, fault: Fault) {
        if let Some(loan) = self.loan.take().filter(|loan| loan.is_fetch) {
            self.confirmed = self.confirmed.min(loan.number);
        }
        self.publish_done();
        self.status.fault.get_or_init(|| self.over.unwrap_or(fault));
        (self.status.waker)();
    }

    pub fn receive(&mut self, head: Head, body: &[u8]) -> Result<(), Fault> {
        let [first, second, _] = head.words;
        match head.kind {
            Kind::Data => {
                let expected = self.expected.pop_front().filter(|&(.., length)| length == body.len());
                let (number, index, length) = expected.ok_or(Fault::Garbage)?;
                self.expected_bytes -= length;
                let entry = &self.entries[(number - self.done) as usize];
                if entry.copy.is_none() {
                    // SAFETY: it is a fetch that is not recalled, so the buffer is ours, and the piece lies inside.
                    unsafe { entry.at(index).copy_from_nonoverlapping(body.as_ptr(), length) };
                }
            }
            Kind::Grant if self.grants < self.asks => {
                (self.grants, self.target) = (self.grants + 1, self.target.filter(|_| first == 1))
            }
            Kind::Done | Kind::Over => {
                let most = self.expected.front().map_or(self.done + self.issued as u64, |&(number, ..)| number);
                if !(self.confirmed..=most).contains(&first) {
                    return Err(Fault::Garbage);
                }
                self.confirmed = first;
                if head.kind == Kind::Over {
                    self.over = Some(if second == 0 { Fault::Closed } else { Fault::Garbage });
                    self.end_loan();
                } else {
                    self.taken = second.clamp(self.taken, self.notified);
                }
                self.publish_done();
            }
            _ => return Err(Fault::Garbage),
        }
        Ok(())
    }

    /// Issues one piece of the first transfer that has any left.
    pub fn produce(&mut self, transport: &mut Transport, resources: &mut Resources) -> Need {
        if self.loan.is_none() && (self.over.is_some() || (self.is_orphan && self.is_idle())) {
            // The responder keeps its memory registered until this.
            transport.queue_head(Head::new(Kind::Close, self.id, []));
            // SAFETY: there is no loan.
            unsafe { self.fail(Fault::Closed) };
            return Need::End;
        }
        let is_reading = self.loan.as_ref().is_some_and(|loan| loan.is_fetch && loan.number < self.number());
        let Some(entry) = self.entries.get(self.issued).filter(|_| self.over.is_none() && !is_reading) else {
            return Need::Nothing;
        };
        let method = entry.method;
        // Short sends would each ask in vain, so this waits for a long one to be first.
        if let Some((_, grants)) =
            self.last_long.filter(|&(number, _)| number > self.number() && method != Method::Messages)
        {
            self.ask(transport, grants.max(self.barrier));
        }
        let has_moved = match method {
            Method::Undecided | Method::Asked => self.decide(transport, resources),
            Method::Direct => self.stride(transport),
            Method::Messages => self.message(transport),
        };
        if has_moved { Need::More } else { Need::Watching }
    }

    /// The number of the transfer that is being issued.
    fn number(&self) -> u64 {
        self.done + self.issued as u64
    }

    /// Sees to it that this many `Grant`s will come. Returns whether they will.
    fn ask(&mut self, transport: &mut Transport, grants: u64) -> bool {
        if self.asks < grants && self.target.is_some() && transport.stage_head(Head::new(Kind::Ask, self.id, [])) {
            self.asks += 1;
        }
        self.asks >= grants
    }

    fn decide(&mut self, transport: &mut Transport, resources: &mut Resources) -> bool {
        let number = self.number();
        let entry = &self.entries[self.issued];
        let is_fetch = entry.transfer.direction == Direction::Fetch;
        let place = if is_fetch { self.source } else { self.target };
        let registrar = transport.registrar().filter(|_| entry.transfer.may_lend && place.is_some());
        let may_go_direct = registrar.is_some();
        let is_first_look = entry.method == Method::Undecided;
        let grants = if is_first_look { entry.grants.max(self.barrier) } else { entry.grants };
        if may_go_direct && !is_fetch && self.grants < grants {
            // With earlier transfers still on the way, a piece would only hold up the sends behind this one.
            if !(self.ask(transport, grants) && is_first_look && self.issued == 0) {
                return false;
            }
            let entry = &mut self.entries[self.issued];
            (entry.method, entry.grants) = (Method::Asked, grants);
            return transport.flush() && self.message(transport);
        }
        if may_go_direct && (self.loan.is_some() || (is_fetch && self.issued > 0)) {
            return false;
        }
        let entry = &mut self.entries[self.issued];
        let bytes = entry.at(0).expose_provenance()..entry.at(entry.len()).addr();
        let register = |pages: std::ops::Range<usize>| {
            let rights = if is_fetch { rights::SOURCE | rights::SINK } else { rights::SOURCE };
            // SAFETY: it asks for no right for a peer.
            unsafe { registrar?.register(std::ptr::with_exposed_provenance_mut(pages.start), pages.len(), rights) }.ok()
        };
        entry.method = Method::Messages;
        if may_go_direct && let Some(pinned) = resources.cache.acquire(bytes, is_fetch, register) {
            (entry.method, self.loan) = (Method::Direct, Some(Loan { number, pinned, is_fetch, strides: 0 }));
        }
        true
    }

    fn stride(&mut self, transport: &mut Transport) -> bool {
        let entry = &mut self.entries[self.issued];
        let (Some(loan), Some(region)) = (&mut self.loan, self.source) else { return false };
        let size = STRIDE.min(entry.len() - entry.issued);
        let place =
            Place { address: region.address.wrapping_add((entry.transfer.offset + entry.issued) as u64), ..region };
        let operation = if loan.is_fetch { Operation::Read(place) } else { Operation::Write(place) };
        let posting =
            Posting { start: entry.at(entry.issued), size, registration: &loan.pinned.registration, token: 0 };
        // SAFETY: the loan holds the registration, and keeps the transfer from ending or being recalled, until every
        // stride has completed or the endpoint has gone.
        if loan.strides == STRIDES || !unsafe { transport.transfer(operation, posting, self.id) } {
            return false;
        }
        (loan.strides, entry.issued) = (loan.strides + 1, entry.issued + size);
        if entry.issued == entry.len() {
            entry.method = Method::Messages;
        }
        true
    }

    fn message(&mut self, transport: &mut Transport) -> bool {
        if self.loan.is_some() && transport.datagram_path().is_some() {
            return false;
        }
        let number = self.number();
        let entry = &mut self.entries[self.issued];
        let (offset, length) = (entry.transfer.offset as u64, entry.len() as u64);
        let (here, size) = (offset.wrapping_add(entry.issued as u64), BODY.min(entry.len() - entry.issued));
        let head = match entry.transfer.direction {
            direction if direction.fills_buffer() && size > 0 => {
                if self.expected_bytes + size > WINDOW || !ask_for_data(direction, self.id, (here, size), transport) {
                    return false;
                }
                self.barrier = self.asks + 1;
                self.expected.push_back((number, entry.issued, size));
                (self.expected_bytes, entry.issued) = (self.expected_bytes + size, entry.issued + size);
                return true;
            }
            Direction::Fetch | Direction::Update(_) => Head::new(Kind::Fetched, self.id, []),
            _ if entry.issued + size < entry.len() => Head::new(Kind::Put, self.id, [here]),
            Direction::Send => Head::new(Kind::Send, self.id, [offset, length]),
            Direction::Notify(word) => Head::new(Kind::Notify, self.id, [offset, length, word]),
        };
        let Some(body) = transport.stage(head, size) else { return false };
        if size > 0 {
            body.copy_from_slice(&entry.rest()[..size]);
        }
        if size > 0 || head.kind != Kind::Send {
            self.barrier = self.asks + 1;
        }
        entry.issued += size;
        self.issued += usize::from(head.kind != Kind::Put);
        true
    }
}

/// Stages the frame that one `Data` answers. Returns whether there was room.
fn ask_for_data(direction: Direction, id: u32, (offset, size): (u64, usize), transport: &mut Transport) -> bool {
    let Direction::Update(update) = direction else {
        return transport.stage_head(Head::new(Kind::Get, id, [offset, size as u64]));
    };
    let words = update::encode(update).map(u64::to_le_bytes);
    let body = transport.stage(Head::new(Kind::Update, id, [offset]), words.as_flattened().len());
    body.map(|body| body.copy_from_slice(words.as_flattened())).is_some()
}
