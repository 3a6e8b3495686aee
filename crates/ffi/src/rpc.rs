//! Calls between processes.

use std::ffi::{c_char, c_int};
use std::io::ErrorKind;

use libc::{EMSGSIZE, ENOMEM, EREMOTEIO};
use tollfree::rpc::{Client, Request, Server};
use tollfree_rma_protocol::record::Frame;

use crate::arguments::{self, Opaque, Out, Rule, c_string, free, given, peer_filter, text};
use crate::failure::{Result, refuse};
use crate::outcome::{answer, handle, status};

export!(tollfree_rpc_bind, tollfree_rpc_server_free, tollfree_rpc_receive, tollfree_rpc_reply, tollfree_rpc_fail);
export!(tollfree_rpc_connect, tollfree_rpc_client_free, tollfree_rpc_call);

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
        Ok(rule.map_or_else(|| Server::bind(name), |rule| Server::bind_with(name, peer_filter(rule, arg)))?)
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
        let request = Box::into_raw(Box::new(server.receive()?));
        let body = (*request).bytes();
        bytes.write(if body.is_empty() { c"".as_ptr().cast() } else { body.as_ptr() });
        length.write(body.len());
        Ok(request)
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
    handle(|| Ok(Client::connect(text(address, "address")?)?))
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
        let body = match client.call(message(arguments::bytes(bytes, length)?)?) {
            Err(error) if error.kind() == ErrorKind::Other => return refuse(EREMOTEIO, error.to_string()),
            outcome => outcome?,
        };
        let copy = libc::malloc(body.len() + 1).cast::<u8>();
        if copy.is_null() {
            return refuse(ENOMEM, format!("there is no memory for a reply of {} bytes", body.len()));
        }
        copy.copy_from_nonoverlapping(body.as_ptr(), body.len());
        copy.add(body.len()).write(0);
        reply.write(copy);
        Ok(body.len().cast_signed())
    })
}
