//! A gateway at 127.0.0.1, peers that know its secret, and callers.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tollfree_fabric::{Event, Mesh, Secret};
use tollfree_gateway::frame::{Ends, Frame, VERSION};
use tollfree_gateway::status::{self, Peer as Link};
use tollfree_gateway::{Config, Control, Notice};
use tollfree_observe::Reason;
use tollfree_socket::gateway::request::{Progress, Purpose, Request, Sockets};
use tollfree_socket::rendezvous::folder::Folder;
use tollfree_sys::clock::{self, SECOND};

const SECRET: &[u8] = b"the-secret-of-these-tests";
const WATCHDOG: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_millis(1);

#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < WATCHDOG, "gave up waiting");
        thread::sleep(PAUSE);
    }
}

/// The two descriptors that stand for signals.
struct Signals([UnixStream; 2]);

impl Control for Signals {
    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.0.each_ref().map(AsFd::as_fd)
    }

    fn reload(&mut self) -> Option<Vec<SocketAddr>> {
        None
    }

    fn notify(&mut self, notice: Notice<'_>) {
        eprintln!("{notice}");
    }
}

/// It leads every link, since its address is the lowest.
pub struct Gateway {
    folder: TempDir,
    signals: [UnixStream; 2],
    thread: Option<JoinHandle<()>>,
}

impl Gateway {
    /// Starts one, and has its peers greet it.
    pub fn with_peers(peers: &[&Peer]) -> Self {
        let (folder, [(stop, own_stop), (reload, own_reload)]) =
            (TempDir::new().unwrap(), [(); 2].map(|()| UnixStream::pair().unwrap()));
        let config = Config {
            listen: ([127, 0, 0, 1], 0).into(),
            peers: peers.iter().map(|peer| peer.address).collect(),
            folder: Folder::open(folder.path()).unwrap(),
            timeout: 600 * SECOND,
            always: true,
            max_connections: 16,
        };
        let thread =
            thread::spawn(|| tollfree_gateway::serve(config, SECRET, &mut Signals([own_stop, own_reload])).unwrap());
        let gateway = Self { folder, signals: [stop, reload], thread: Some(thread) };
        peers.iter().for_each(|peer| peer.greet(&gateway));
        gateway
    }

    pub fn link(&self, peer: &Peer) -> Link {
        let folder = Folder::open(self.folder.path()).unwrap();
        let (_, status) = eventually(|| status::query(&folder).ok()?);
        status.peers.into_iter().find(|link| link.address == peer.address).unwrap()
    }

    /// Asks for a connection with these descriptors as the proof.
    pub fn call(&self, purpose: Purpose, Ends { leader, follower }: Ends, proof: &[RawFd]) -> Caller {
        let socket = UnixStream::connect(self.folder.path().join("tollfree-gateway")).unwrap();
        socket.set_nonblocking(true).unwrap();
        Request { purpose, key: 1, near: leader, far: follower, ..Request::DESCRIBE }
            .send(socket.as_raw_fd(), proof)
            .unwrap();
        Caller(socket)
    }

    /// Asks as the holder of a connection does.
    pub fn attach(&self, connection: &Connection) -> Caller {
        self.call(Purpose::Attach, connection.ends, &[token(&connection.near).as_raw_fd()])
    }

    /// Waits until it has stopped, which it does only if it carries nothing.
    pub fn stop(mut self) {
        self.signals[0].write_all(b"x").unwrap();
        let thread = self.thread.take().unwrap();
        eventually(|| thread.is_finished().then_some(()));
        thread.join().unwrap();
    }
}

pub struct Caller(UnixStream);

impl Caller {
    /// The gateway's next word: a reason, or `None` if a channel follows.
    #[track_caller]
    pub fn answer(&mut self) -> Option<Reason> {
        let mut code = [0];
        assert_eq!(eventually(|| self.0.read(&mut code).ok()), 1, "the gateway has hung up");
        Reason::from_code(code[0])
    }
}

/// What shows that its sender holds a descriptor.
pub fn token(of: &impl AsRawFd) -> File {
    File::options().read(true).custom_flags(libc::O_PATH).open(format!("/proc/self/fd/{}", of.as_raw_fd())).unwrap()
}

/// A TCP connection from the gateway's host to a peer's.
pub struct Connection {
    pub near: TcpStream,
    pub far: TcpStream,
    pub ends: Ends,
}

impl Connection {
    pub fn to(peer: &Peer) -> Self {
        let listener = TcpListener::bind((peer.address.ip(), 0)).unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let ends = Ends { leader: near.local_addr().unwrap(), follower: near.peer_addr().unwrap() };
        Self { near, far: listener.accept().unwrap().0, ends }
    }

    /// What the peer's gateway would find at its end.
    pub fn far_progress(&self) -> Progress {
        let inode = rustix::fs::fstat(&self.far).unwrap().st_ino as u32;
        Sockets::open().unwrap().progress(inode, self.ends.follower, self.ends.leader).unwrap()
    }
}

/// A far gateway that sends whatever the test gives it.
pub struct Peer {
    address: SocketAddr,
    outbox: Sender<Vec<u8>>,
    /// The gateway's frames, and `None` at the end of each session.
    inbox: Receiver<Option<Frame>>,
}

impl Peer {
    /// One at 127.0.0.N.
    pub fn new(number: u8) -> Self {
        let ((outbox, to_send), (heard, inbox), (listening, address)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        thread::spawn(move || {
            let mesh = Mesh::open(([127, 0, 0, number], 0).into(), Secret::new(SECRET), 300 * SECOND).unwrap();
            listening.send(mesh.address().unwrap()).unwrap();
            play(mesh, &to_send, &heard);
        });
        Self { address: address.recv().unwrap(), outbox, inbox }
    }

    pub fn send(&self, message: Vec<u8>) {
        self.outbox.send(message).unwrap();
    }

    pub fn say(&self, frame: Frame) {
        self.send(encode(frame));
    }

    /// The next frame that is no update, or `None` if the session ends first.
    #[track_caller]
    pub fn hear(&self) -> Option<Frame> {
        eventually(|| self.inbox.try_recv().ok().filter(|frame| !matches!(frame, Some(Frame::Update(..)))))
    }

    /// Waits for the gateway's next call, and answers it.
    #[track_caller]
    pub fn greet(&self, gateway: &Gateway) {
        assert_eq!(self.hear(), Some(Frame::Hello(VERSION, true)));
        self.say(Frame::Hello(VERSION, true));
        eventually(|| gateway.link(self).problem.is_none().then_some(()));
    }
}

pub fn encode(frame: Frame) -> Vec<u8> {
    let mut message = Vec::new();
    frame.append_to(&mut message);
    message
}

fn play(mut mesh: Mesh, to_send: &Receiver<Vec<u8>>, heard: &Sender<Option<Frame>>) {
    let mut current = 0;
    loop {
        mesh.attend(clock::now());
        mesh.turn();
        mesh.deliver(|event| match event {
            Event::Ready { session, .. } => current = session,
            Event::Ended { .. } => _ = heard.send(None),
            Event::Message(_, mut message) => {
                while let Ok((frame, _)) = Frame::take(&mut message) {
                    let _ = heard.send(Some(frame));
                }
            }
        });
        match to_send.try_recv() {
            Ok(message) => assert!(mesh.send(current, &message)),
            Err(TryRecvError::Empty) => thread::sleep(PAUSE),
            Err(TryRecvError::Disconnected) => return,
        }
        mesh.flush();
    }
}
