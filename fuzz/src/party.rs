//! One end of a real connection, driven as the preloaded library drives it.

use std::cell::{Cell, RefCell, RefMut};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_PEEK, pollfd};
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, sockopt};
use tollfree_shm::window::Window;
use tollfree_socket::buffers::{Bytes, Message, vector};
use tollfree_socket::doorbell::{Doorbell, Name};
use tollfree_socket::handshake::InternalFds;
use tollfree_socket::settings::Settings;
use tollfree_socket::{
    Caller, Connection, Env, Guard, Holder, Role, Shared, Signals, ThreadState, WaitRequest, recv, send,
};
use tollfree_sys::clock::Nanos;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Kernel, Linux};

#[derive(Clone, Copy, Debug, arbitrary::Arbitrary)]
pub enum Transport {
    Unix,
    Tcp,
}

pub struct Party {
    pub socket: OwnedFd,
    state: RefCell<(Holder, Shared)>,
    process: Process,
    thread: ThreadState,
}

pub struct Process {
    settings: Settings<'static>,
    is_off: bool,
    internal_fds: RefCell<Vec<RawFd>>,
    offered: Cell<Option<OwnedFd>>,
    doorbells: RefCell<Vec<(Box<Doorbell>, Option<Owned>)>>,
}

// SAFETY: these are the real calls.
unsafe impl Kernel for Process {}

impl InternalFds for Process {
    fn keep_fd(&self, fd: Owned) -> Option<Owned> {
        if let Some(file) = peek_descriptor(&fd) {
            self.offered.set(Some(file));
        }
        self.internal_fds.borrow_mut().push(fd.raw());
        Some(fd)
    }

    fn close_fd(&self, fd: Owned) {
        let closed = self.internal_fds.borrow_mut().extract_if(.., |kept| *kept == fd.raw()).count();
        assert_eq!(closed, 1, "it closed a descriptor that was not its own");
    }

    fn add_doorbell(&self, fd: Owned, name: Name) -> Option<&'static Doorbell> {
        let (doorbell, mut doorbells) = (Box::<Doorbell>::default(), self.doorbells.borrow_mut());
        doorbell.reset(fd.raw(), &name);
        doorbells.push((doorbell, Some(fd)));
        // SAFETY: the box lasts as long as the process, which outlasts the holder's last use of it.
        doorbells.last().map(|(doorbell, _)| unsafe { &*std::ptr::from_ref(&**doorbell) })
    }

    fn drop_doorbell(&self, doorbell: &'static Doorbell) {
        if doorbell.release() {
            let mut doorbells = self.doorbells.borrow_mut();
            let (_, fd) = doorbells.iter_mut().find(|(own, _)| std::ptr::eq(&**own, doorbell)).unwrap();
            self.close_fd(fd.take().expect("it closed a doorbell twice"));
        }
    }
}

impl Env for Process {
    fn settings(&self) -> &Settings<'_> {
        &self.settings
    }

    fn may_promote(&self) -> bool {
        true
    }

    fn is_off(&self) -> bool {
        self.is_off
    }
}

pub struct Locked<'a>(RefMut<'a, (Holder, Shared)>, &'a Process);

impl Guard for Locked<'_> {
    type Env = Process;

    fn connection(&mut self) -> Connection<'_, Process> {
        let (holder, shared) = &mut *self.0;
        holder.connection(shared, self.1)
    }
}

struct Call<'a>(&'a Party);

// SAFETY: these are the real calls.
unsafe impl Kernel for Call<'_> {}

impl<'a> Caller for Call<'a> {
    type Guard = Locked<'a>;

    fn lock(&self, _: bool) -> Option<Locked<'a>> {
        Some(self.0.lock())
    }

    fn thread(&self) -> &ThreadState {
        &self.0.thread
    }

    fn give_way(&self) -> bool {
        false
    }

    /// Both ends share one thread, so a wait for room would be in vain.
    fn sleep(&self, _: &mut [pollfd], _: Nanos, _: Signals, _: bool) -> Result<usize> {
        Err(Errno::INTR)
    }

    fn parks(&self) -> bool {
        false
    }

    fn park(&self, _: &mut WaitRequest<'_>) -> Result<()> {
        Err(Errno::NOSYS)
    }
}

fn peek_descriptor(socket: &Owned) -> Option<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::PEEK | RecvFlags::DONTWAIT).ok()?;
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else { return None };
    files.next()
}

impl Party {
    /// The two ends of a new connection. Each starts its handshake at its first call.
    pub fn pair(transport: Transport) -> [Self; 2] {
        static LISTENER: LazyLock<TcpListener> = LazyLock::new(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
        let [near, far] = match transport {
            Transport::Unix => <[_; 2]>::from(UnixStream::pair().unwrap()).map(OwnedFd::from),
            Transport::Tcp => {
                [TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap(), LISTENER.accept().unwrap().0].map(|end| {
                    end.set_nodelay(true).unwrap();
                    // Otherwise closed connections would use up the ports.
                    sockopt::set_socket_linger(&end, Some(Duration::ZERO)).unwrap();
                    end.into()
                })
            }
        };
        [Self::new(near, Role::Client), Self::new(far, Role::Server)]
    }

    fn new(socket: OwnedFd, role: Role) -> Self {
        let mut settings = Settings::DEFAULT;
        settings.promote_after = Some(1);
        let (internal_fds, offered, doorbells) = Default::default();
        let process = Process { settings, is_off: false, internal_fds, offered, doorbells };
        // SAFETY: the party owns the socket, and closes it only after its last use of the holder.
        let holder = unsafe { Holder::new(socket.as_raw_fd()) };
        Self { socket, state: RefCell::new((holder, Shared::new(role))), process, thread: ThreadState::default() }
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked(self.state.borrow_mut(), &self.process)
    }

    pub fn has_rings(&self) -> bool {
        self.lock().connection().has_rings()
    }

    /// Whether it is in a handshake, or has a channel already.
    pub fn has_begun(&self) -> bool {
        let (holder, _) = &*self.state.borrow();
        holder.is_in_handshake() || holder.has_channel()
    }

    /// The channel's file, if this end was the one that listened.
    pub fn offered_file(&self) -> Option<OwnedFd> {
        self.process.offered.take()
    }

    /// Takes the record with which its socket has come from another holder.
    pub fn read_record(&mut self, file: RawFd) -> Result<()> {
        let (holder, shared) = self.state.get_mut();
        holder.read_record(shared, &self.process, file, 0)
    }

    pub fn switch(&mut self, is_off: bool) {
        self.process.is_off = is_off;
    }

    /// A write that does not wait. `bytes` must not be empty.
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        // SAFETY: `bytes` outlives the source.
        let source = unsafe { Bytes::new(bytes.as_ptr(), bytes.len()) };
        if send::try_send(&Call(self), &source) {
            return Ok(bytes.len());
        }
        let rest = |done| Linux.send(self.socket.as_raw_fd(), &bytes[done..]);
        send::send(&Call(self), &source, MSG_DONTWAIT, || rest(0), |_, done, _| rest(done))
    }

    /// A read that does not wait. `buffer` must not be empty.
    pub fn read(&mut self, buffer: &mut [u8], peek: bool) -> Result<usize> {
        self.lock().connection().note_wait();
        if !peek && let Some(result) = recv::try_recv(&Call(self), Window::over(buffer), true) {
            return result;
        }
        let (part, flags) = (vector(buffer.as_mut_ptr(), buffer.len()), MSG_DONTWAIT | if peek { MSG_PEEK } else { 0 });
        // SAFETY: `part` and `buffer` outlive the sink, which is not used once the kernel's own call has the buffer.
        let mut sink = unsafe { Message::new(&part, 1, 0, (std::ptr::null_mut(), 0)) }.unwrap();
        recv::recv(&Call(self), &mut sink, flags, || Linux.recv(self.socket.as_raw_fd(), buffer, flags)).result()
    }

    /// Passes a byte to `other`, which must get it.
    pub fn greet(&mut self, other: &mut Self) {
        assert_eq!(self.write(b"!"), Ok(1));
        let mut byte = [0];
        let outcome = std::iter::repeat_with(|| other.read(&mut byte, false)).find(|got| *got != Err(Errno::AGAIN));
        assert_eq!((outcome, &byte), (Some(Ok(1)), b"!"));
    }
}

impl Drop for Party {
    fn drop(&mut self) {
        let (holder, shared) = self.state.get_mut();
        holder.connection(shared, &self.process).before_close();
        holder.release_all(&self.process);
        assert!(self.process.internal_fds.borrow().is_empty(), "an internal descriptor is left open");
    }
}
