//! One connection that the gateway carries.

use tollfree_shm::channel::Watch;
use tollfree_shm::hot_set::Member;
use tollfree_socket::gateway::mirror::Mirror;
use tollfree_socket::gateway::request::Request;
use tollfree_sys::clock::Nanos;

/// Whether a circuit's updates can flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// It waits for room on its link.
    Parked,
    /// The far gateway does not have it, or the link is down. Its time-out runs from this time.
    Unpaired(Nanos),
}

/// How the gateway wakes a circuit's program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doorbell {
    /// The program has yet to choose. It has asked through this caller.
    Unchosen(usize),
    Caller(usize),
    None,
}

pub struct Circuit {
    pub mirror: Mirror,
    pub id: u64,
    pub link: usize,
    pub request: Request,
    /// The inode of its socket, if it has come from an earlier gateway.
    pub adopted_for: Option<u32>,
    pub doorbell: Doorbell,
    pub flow: Flow,
    /// Its next turn sends an update, whether or not the mirror calls for one.
    pub is_due: bool,
    /// The pieces and the bytes that it has sent and received since the last upkeep.
    pub traffic: (u64, u64),
    /// When an upkeep last found any.
    pub last_busy: Nanos,
}

impl Circuit {
    pub fn new(mirror: Mirror, id: u64, link: usize, request: Request, caller: usize, now: Nanos) -> Self {
        let (doorbell, flow) = (Doorbell::Unchosen(caller), Flow::Unpaired(now));
        Self {
            mirror,
            id,
            link,
            request,
            adopted_for: None,
            doorbell,
            flow,
            is_due: false,
            traffic: (0, 0),
            last_busy: now,
        }
    }

    pub fn is_paired(&self) -> bool {
        !matches!(self.flow, Flow::Unpaired(_))
    }

    #[inline]
    pub fn count(&mut self, bytes: usize) {
        self.traffic = (self.traffic.0 + 1, self.traffic.1 + bytes as u64);
    }
}

/// A circuit's place among those that the gateway waits for.
#[derive(Default)]
pub struct Slot(pub Option<Circuit>);

impl Member for Slot {
    #[inline]
    fn watch(&self) -> Option<Watch<'_>> {
        self.0.as_ref().map(|circuit| circuit.mirror.watch())
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.0.as_ref().is_some_and(|circuit| circuit.flow == Flow::Open)
    }

    #[inline]
    fn is_pending(&self) -> bool {
        self.0.as_ref().is_some_and(|it| it.flow == Flow::Open && (it.is_due || it.mirror.has_news(false)))
    }
}
