//! One end of a real connection, driven as the preloaded library drives it.

use std::cell::RefCell;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, sockopt};
use tollfree_socket::buffers::{Bytes, Message, Vectors};
use tollfree_socket::settings::Settings;
use tollfree_socket::{Direction, End, Holder, Host, Quick, Ringer, Stream, Written};

#[derive(Clone, Copy, Debug, arbitrary::Arbitrary)]
pub enum Transport {
    Unix,
    Tcp,
}

pub struct Party {
    pub socket: OwnedFd,
    end: End,
    holder: Holder,
    process: Process,
}

struct Process {
    settings: Settings<'static>,
    off: bool,
    hidden: RefCell<Vec<OwnedFd>>,
    offered: RefCell<Option<OwnedFd>>,
}

impl Host for Process {
    fn settings(&self) -> &Settings<'_> {
        &self.settings
    }

    fn hide(&self, fd: OwnedFd) -> Option<RawFd> {
        if let Some(file) = peek_descriptor(&fd) {
            self.offered.replace(Some(file));
        }
        let number = fd.as_raw_fd();
        self.hidden.borrow_mut().push(fd);
        Some(number)
    }

    fn close(&self, hidden: RawFd) {
        let closed = self.hidden.borrow_mut().extract_if(.., |fd| fd.as_raw_fd() == hidden).count();
        assert_eq!(closed, 1, "it closed a descriptor that was not its own");
    }

    fn is_off(&self) -> bool {
        self.off
    }
}

fn peek_descriptor(socket: &OwnedFd) -> Option<OwnedFd> {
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
        [Self::new(near, false), Self::new(far, true)]
    }

    fn new(socket: OwnedFd, accepted: bool) -> Self {
        let mut settings = Settings::from_variables(|_| None).unwrap();
        settings.promote_after = 1;
        let process = Process { settings, off: false, hidden: RefCell::default(), offered: RefCell::default() };
        Self { holder: Holder::new(socket.as_raw_fd()), socket, end: End::new(accepted), process }
    }

    pub fn stream(&mut self) -> Stream<'_> {
        Stream::new(&mut self.end, &mut self.holder, &self.process)
    }

    /// Whether it is waiting for the other end's call, or has shared memory already.
    pub fn has_begun(&self) -> bool {
        self.holder.is_meeting() || self.holder.has_link()
    }

    /// The shared memory's file, if this end took the call.
    pub fn offered_file(&self) -> Option<OwnedFd> {
        self.process.offered.take()
    }

    pub fn switch(&mut self, off: bool) {
        self.process.off = off;
    }

    /// A write that does not wait.
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        // SAFETY: `bytes` outlives the source.
        let source = unsafe { Bytes::new(bytes.as_ptr(), bytes.len()) };
        let (mut ringer, mut done) = (Ringer::default(), 0);
        if self.stream().write_quickly(&source, &mut ringer) {
            return Ok(bytes.len());
        }
        let written = self.stream().write(&source, &mut done, &mut ringer)?;
        if done > 0 || matches!(written, Written::All) {
            return Ok(done);
        }
        self.stream().enter_kernel(Direction::Out);
        let sent = net::send(&self.socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        self.stream().return_from_kernel(Direction::Out, sent);
        sent
    }

    /// A read that does not wait. `buffer` must not be empty.
    pub fn read(&mut self, buffer: &mut [u8], peek: bool) -> Result<usize> {
        self.stream().note_wait();
        if !self.stream().is_linked() {
            self.stream().enter_kernel(Direction::In);
            let flags = if peek { RecvFlags::PEEK | RecvFlags::DONTWAIT } else { RecvFlags::DONTWAIT };
            let count = net::recv(&self.socket, buffer, flags).map(|(count, _)| count);
            self.stream().return_from_kernel(Direction::In, if peek { Ok(0) } else { count });
            return count;
        }
        // SAFETY: `buffer` is writable for its length.
        match (!peek).then(|| unsafe { self.stream().read_quickly(buffer.as_mut_ptr(), buffer.len()) }) {
            Some(Quick::Read(count)) => return Ok(count),
            Some(Quick::Empty) => return Err(Errno::AGAIN),
            _ => {}
        }
        let vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: `vector` and `buffer` outlive the sink, which is given no room for control data.
        let mut sink = unsafe { Message::new(Vectors::new(&vector, 1).unwrap(), 0, (std::ptr::null_mut(), 0)) };
        if peek { self.stream().peek(&mut sink) } else { self.stream().read(&mut sink, 0) }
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
        self.stream().prepare_to_close();
        self.stream().release();
        assert!(self.process.hidden.borrow().is_empty(), "a hidden descriptor is left open");
    }
}
