//! Calls between processes.

use std::ffi::{c_char, c_int};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use libc::{EAGAIN, EBUSY, EMSGSIZE, ENOMEM, EREMOTEIO};
use tollfree::rpc::{self, Call, Client, Event, Request};
use tollfree_rma_protocol::record::Frame;

use crate::arguments::{self, CPeer, Opaque, Out, Rule, c_string, departure_errno, free, given, peer_filter, text};
use crate::failure::{Failure, Result, refuse};
use crate::outcome::{answer, handle, status};
use crate::waits::{timeout, until_signal, waiting};

export!(tollfree_rpc_bind, tollfree_rpc_server_free, tollfree_rpc_receive, tollfree_rpc_reply, tollfree_rpc_fail);
export!(tollfree_rpc_poll, tollfree_rpc_server_fd, tollfree_rpc_watch_clients, tollfree_rpc_bytes, tollfree_rpc_sender);
export!(tollfree_rpc_connect, tollfree_rpc_connect_when_bound, tollfree_rpc_client_free, tollfree_rpc_call);
export!(tollfree_rpc_start, tollfree_rpc_try_start, tollfree_rpc_client_fd, tollfree_rpc_client_poll);
export!(tollfree_rpc_pending_done, tollfree_rpc_pending_wait, tollfree_rpc_pending_free);

type Left = extern "C-unwind" fn(&CPeer, c_int, Opaque);
/// The program frees a call before its client.
pub type Pending = Call<'static>;

pub struct Server {
    pub server: rpc::Server,
    on_leave: OnceLock<(Left, Opaque)>,
}

impl Server {
    /// Takes a request if there is one, and tells the program of the departures before it.
    pub fn poll(&self) -> io::Result<Option<Request>> {
        if self.on_leave.get().is_none() {
            return self.server.poll();
        }
        std::iter::from_fn(|| self.server.poll_event().transpose())
            .find_map(|event| event.map(|event| self.hear(event)).transpose())
            .transpose()
    }

    fn receive(&self) -> Result<Request> {
        if self.on_leave.get().is_none() {
            return waiting(|| self.server.receive());
        }
        let began = Instant::now();
        let left = || timeout().map_or(Duration::MAX, |limit| limit.saturating_sub(began.elapsed()));
        loop {
            if let Some(request) =
                self.hear(until_signal(|| tollfree::with_timeout(left(), || self.server.wait_event()))?)
            {
                return Ok(request);
            }
        }
    }

    fn hear(&self, event: Event) -> Option<Request> {
        match (event, self.on_leave.get()) {
            (Event::Called(request), _) => return Some(request),
            (Event::Left(peer, departure), Some(&(left, arg))) => left(&peer.into(), departure_errno(departure), arg),
            _ => {}
        }
        None
    }
}

/// `TOLLFREE_RPC_MAX`, which programs have compiled in.
const MOST: usize = 261_120;
const _: () = assert!(MOST <= Frame::MOST);

fn message(bytes: &[u8]) -> Result<&[u8]> {
    match bytes.len() {
        ..=MOST => Ok(bytes),
        length => refuse(EMSGSIZE, format!("a message has at most {MOST} bytes, not {length}: use a region")),
    }
}

unsafe extern "C" fn tollfree_rpc_bind(name: *const c_char, rule: Option<Rule>, arg: Opaque) -> *mut Server {
    handle(|| {
        let name = text(name, "name")?;
        let server =
            rule.map_or_else(|| rpc::Server::bind(name), |rule| rpc::Server::bind_with(name, peer_filter(rule, arg)))?;
        Ok(Server { server, on_leave: OnceLock::new() })
    })
}

extern "C" fn tollfree_rpc_server_free(server: Option<Box<Server>>) -> c_int {
    free(server, "server")
}

unsafe extern "C" fn tollfree_rpc_receive(
    server: Option<&Server>,
    bytes: Out<*const u8>,
    length: Out<usize>,
) -> *mut Request {
    answer(|| {
        let (server, bytes, length) = (given(server, "server")?, given(bytes, "bytes")?, given(length, "length")?);
        Ok(hand_out(server.receive()?, bytes, length))
    })
}

unsafe extern "C" fn tollfree_rpc_poll(
    server: Option<&Server>,
    bytes: Out<*const u8>,
    length: Out<usize>,
) -> *mut Request {
    answer(|| {
        let (server, bytes, length) = (given(server, "server")?, given(bytes, "bytes")?, given(length, "length")?);
        server
            .poll()?
            .map_or_else(|| refuse(EAGAIN, "no request has come"), |request| Ok(hand_out(request, bytes, length)))
    })
}

unsafe fn hand_out(request: Request, bytes: NonNull<*const u8>, length: NonNull<usize>) -> *mut Request {
    let request = Box::into_raw(Box::new(request));
    length.write(lend_bytes(&*request, bytes));
    request
}

unsafe fn lend_bytes(request: &Request, place: NonNull<*const u8>) -> usize {
    let body = request.bytes();
    place.write(if body.is_empty() { c"".as_ptr().cast() } else { body.as_ptr() });
    body.len()
}

unsafe extern "C" fn tollfree_rpc_bytes(request: Option<&Request>, bytes: Out<*const u8>) -> isize {
    answer(|| Ok(lend_bytes(given(request, "request")?, given(bytes, "bytes")?).cast_signed()))
}

unsafe extern "C" fn tollfree_rpc_sender(request: Option<&Request>, peer: Out<CPeer>) -> c_int {
    status(|| {
        let (request, peer) = (given(request, "request")?, given(peer, "peer")?);
        peer.write(request.client().into());
        Ok(())
    })
}

extern "C" fn tollfree_rpc_server_fd(server: Option<&Server>) -> c_int {
    answer(|| Ok(given(server, "server")?.server.as_fd().as_raw_fd()))
}

extern "C" fn tollfree_rpc_watch_clients(server: Option<&Server>, left: Option<Left>, arg: Opaque) -> c_int {
    status(|| {
        let (server, left) = (given(server, "server")?, given(left, "left")?);
        server.server.watch_clients();
        server.on_leave.set((left, arg)).or_else(|_| refuse(EBUSY, "the server's clients are watched already"))
    })
}

unsafe extern "C" fn tollfree_rpc_reply(request: Option<Box<Request>>, bytes: *const u8, length: usize) -> c_int {
    status(|| Ok(given(request, "request")?.reply(message(arguments::bytes(bytes, length)?)?)?))
}

unsafe extern "C" fn tollfree_rpc_fail(request: Option<Box<Request>>, why: *const c_char) -> c_int {
    status(|| {
        let (request, why) = (given(request, "request")?, c_string(why, "why")?.to_string_lossy());
        message(why.as_bytes())?;
        Ok(request.fail(&why)?)
    })
}

unsafe extern "C" fn tollfree_rpc_connect(address: *const c_char) -> *mut Client {
    handle(|| text(address, "address").and_then(|address| waiting(|| Client::connect(address))))
}

unsafe extern "C" fn tollfree_rpc_connect_when_bound(address: *const c_char) -> *mut Client {
    handle(|| text(address, "address").and_then(|address| waiting(|| Client::connect_when_bound(address))))
}

extern "C" fn tollfree_rpc_client_free(client: Option<Box<Client>>) -> c_int {
    free(client, "client")
}

unsafe extern "C" fn tollfree_rpc_call(
    client: Option<&Client>,
    bytes: *const u8,
    length: usize,
    reply: Out<*mut u8>,
) -> isize {
    answer(|| {
        let (client, reply) = (given(client, "client")?, given(reply, "reply")?);
        let request = message(arguments::bytes(bytes, length)?)?;
        take_reply(reply, || client.call(request))
    })
}

/// Waits for a reply, and gives the program a copy.
unsafe fn take_reply(place: NonNull<*mut u8>, wait: impl FnOnce() -> io::Result<Vec<u8>>) -> Result<isize> {
    let as_servers = |error: io::Error| match error.kind() {
        ErrorKind::Other => io::Error::other(Failure { errno: EREMOTEIO, text: error.to_string() }),
        _ => error,
    };
    let body = waiting(|| wait().map_err(as_servers))?;
    let copy = libc::malloc(body.len() + 1).cast::<u8>();
    if copy.is_null() {
        return refuse(ENOMEM, format!("there is no memory for a reply of {} bytes", body.len()));
    }
    copy.copy_from_nonoverlapping(body.as_ptr(), body.len());
    copy.add(body.len()).write(0);
    place.write(copy);
    Ok(body.len().cast_signed())
}

unsafe extern "C" fn tollfree_rpc_start(
    client: Option<&'static Client>,
    bytes: *const u8,
    length: usize,
) -> *mut Pending {
    handle(|| {
        let (client, request) = (given(client, "client")?, message(arguments::bytes(bytes, length)?)?);
        waiting(|| client.start(request))
    })
}

unsafe extern "C" fn tollfree_rpc_try_start(
    client: Option<&'static Client>,
    bytes: *const u8,
    length: usize,
) -> *mut Pending {
    handle(|| {
        let started = given(client, "client")?.try_start(message(arguments::bytes(bytes, length)?)?)?;
        started.map_or_else(|| refuse(EAGAIN, "the server has no room for the request yet"), Ok)
    })
}

extern "C" fn tollfree_rpc_client_fd(client: Option<&Client>) -> c_int {
    answer(|| Ok(given(client, "client")?.as_fd().as_raw_fd()))
}

extern "C" fn tollfree_rpc_client_poll(client: Option<&Client>) -> c_int {
    status(|| Ok(given(client, "client")?.poll()?))
}

extern "C" fn tollfree_rpc_pending_done(pending: Option<&Pending>) -> c_int {
    answer(|| Ok(given(pending, "pending")?.is_done().into()))
}

unsafe extern "C" fn tollfree_rpc_pending_wait(pending: Option<&mut Pending>, reply: Out<*mut u8>) -> isize {
    answer(|| {
        let (pending, reply) = (given(pending, "pending")?, given(reply, "reply")?);
        take_reply(reply, || pending.wait())
    })
}

extern "C" fn tollfree_rpc_pending_free(pending: Option<Box<Pending>>) -> c_int {
    free(pending, "pending")
}
