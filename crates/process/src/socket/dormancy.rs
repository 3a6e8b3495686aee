//! Idle sockets that `fork`, `exec` and `exit` pass over, so that those cost what is busy and not what is open.
//!
//! ```text
//!            a fork or a spawn finds it old, idle and without a channel
//!   awake  ------------------------------------------------------------>  dormant
//!          <------------------------------------------------------------
//!                  anything locks it, and it catches up on the forks
//! ```
//!
//! No process writes to a dormant socket's slot, so none copies its page. The forks that it misses do not count their
//! children as its [holders](tollfree_socket::Family). Instead, nobody promotes it until the kernel says that only one of
//! those [`Relatives`] is left.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use tollfree_shm::relatives::Relatives;
use tollfree_sys::fork;

use super::sharing::Lockers;
use super::slot::{Dormancy, MADE, Socket, State, Usage};
use crate::fork_shared::ForkShared;
use crate::lock::Lock;
use crate::slab::Slab;
use crate::{table, view};

/// With no more slots than this, visiting them all is cheap, and a child that closes a socket frees it for promotion.
const FEW: usize = 256;
/// This many of the newest sockets stay awake, as the likeliest to be meant for the child.
const NEWEST: u64 = 64;

/// How many forks this process and its ancestors have begun.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// This process's own relatives, and its generation. Only a holder of the slab's lock takes this one.
static RELATIVES: Lock<Option<(Relatives, u32)>> = Lock::new(None);

/// Readies the sockets for a new process: the `newest` get lockers, and the idle become dormant. Returns how many are
/// awake, which are now the slab's first.
pub fn settle(sockets: &mut Slab<Socket>, newest: u64, is_fork: bool) -> usize {
    // SeqCst: pairs with `Socket::wake`. This finds a socket awake, or else that socket finds that it has missed a fork.
    let forks = FORKS.fetch_add(is_fork.into(), SeqCst);
    let count = sockets.put_first(usize::MAX, |socket| !socket.is_dormant.load(SeqCst));
    let (awake, is_crowded) = (&sockets.all()[..count], sockets.all().len() > FEW);
    if awake.is_empty() {
        return 0;
    }
    let mut lockers = Lockers::new(awake, newest);
    awake.iter().for_each(|socket| socket.choose_locker(&mut lockers));
    let Some(relatives) = is_crowded.then(own_relatives).flatten() else { return count };
    let dormancy = Dormancy { relatives, forks, generation: fork::generation() };
    sockets.put_first(count, |socket| !socket.try_to_sleep(dormancy))
}

fn own_relatives() -> Option<Relatives> {
    let mut own = RELATIVES.lock();
    if own.is_none_or(|(_, generation)| generation != fork::generation()) {
        *own = Some((Relatives::new().ok()?, fork::generation()));
    }
    own.map(|(relatives, _)| relatives)
}

impl Socket {
    /// Whether it is dormant. Unless it is locked, that may end at any moment.
    #[inline(always)]
    pub fn is_dormant(&self) -> bool {
        // Relaxed: it changes under the lock.
        self.is_dormant.load(Relaxed)
    }

    /// Returns whether it has become dormant.
    fn try_to_sleep(&self, dormancy: Dormancy) -> bool {
        let mut state = self.state.lock();
        let is_idle = state.numbers == 1
            && state.serial + NEWEST < MADE.load(Relaxed)
            && state.usage != Usage::Substituted
            && !state.has_left
            && state.fork.as_ref().is_none_or(ForkShared::is_sole_holder)
            && state.holder.try_to_pass_over();
        if !is_idle && state.usage != Usage::Free {
            return false;
        }
        if is_idle && !view::survives(state.holder.socket()) {
            table::set_dormant(state.holder.socket(), true);
        }
        state.dormancy = is_idle.then_some(dormancy);
        self.is_dormant.store(true, Relaxed);
        true
    }

    /// Call this on locking a dormant socket. It makes no system call, so a `vfork` child can do it for its parent.
    #[cold]
    #[inline(never)]
    pub(super) fn wake(&'static self, state: &mut State) {
        if let Some(dormancy) = state.dormancy {
            table::set_dormant(state.holder.socket(), false);
            if dormancy.generation != fork::generation() {
                // SAFETY: it has had no call in flight since before this process began.
                unsafe { self.inherit_uncounted(state) };
            }
        }
        // SeqCst, here and in `note_missed_forks`: pairs with `settle`. A child that is forked before this store wakes its
        // copy afresh.
        self.is_dormant.store(false, SeqCst);
        state.note_missed_forks();
    }

    /// Sees to a socket that was dormant when the `fork` began, and that another thread may have locked since.
    ///
    /// # Safety
    ///
    /// This must be the only thread of a child that has just been forked.
    pub unsafe fn after_missed_fork(&'static self) {
        // SAFETY: whoever holds the lock is gone, and the caller answers for the rest.
        unsafe {
            if !self.is_dormant() {
                let mut state = self.state.make_guard_unchecked();
                state.note_missed_forks();
                self.inherit_uncounted(&mut state);
            } else if self.state.is_locked() {
                self.state.force_unlock();
            }
        }
    }

    /// # Safety
    ///
    /// No call that is in flight on it may go on.
    unsafe fn inherit_uncounted(&'static self, state: &mut State) {
        if let Some(fork) = &mut state.fork {
            // Its first call joins the family, as one does after an `exec` that failed.
            fork.forget_counts();
            state.holder.connection(&mut state.shared, self).prepare_to_leave();
        }
        // SAFETY: the caller answers for it.
        unsafe { self.inherit(state) };
    }
}

impl State {
    fn note_missed_forks(&mut self) {
        if let Some(dormancy) = self.dormancy.filter(|dormancy| dormancy.forks != FORKS.load(SeqCst)) {
            self.holder.add_uncounted(dormancy.relatives);
        }
    }
}
