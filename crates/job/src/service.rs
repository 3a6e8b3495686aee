//! The thread that answers other nodes' calls while the program computes.
//!
//! A request's first word says whom it is for: the registry, or whatever has registered under that word.

use std::collections::BTreeMap;
use std::io::Result;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use tollfree_fiber::{lock, shielded};
use tollfree_rma::port;
use tollfree_rma::rpc::{Client, Request, Server};

use crate::cause::Cause;
use crate::registry::Registry;
use crate::words;

/// What a node calls its server.
pub const NAME: &str = "tollfree-service";

pub const ENTER: u64 = 1;
pub const RESERVE: u64 = 2;
/// The answer is empty, and shows that the node is alive.
pub const PING: u64 = 3;
/// From this node to itself.
const STOP: u64 = 4;
/// Each [`Handler`] has a word with this bit.
pub const HANDLER: u64 = 1 << 63;

/// Something that other nodes call. Neither method may wait, or use the engine.
pub trait Handler: Send + Sync {
    /// `body` is what follows the request's first word.
    fn serve(&self, request: Request, body: &[u8]) -> Result<()>;
    fn on_departure(&self, node: usize, cause: &Cause);
}

#[derive(Default)]
pub struct Handlers {
    /// Only node 0 has one.
    pub registry: Option<Mutex<Registry>>,
    pub by_word: Mutex<BTreeMap<u64, Arc<dyn Handler>>>,
}

impl Handlers {
    pub fn on_departure(&self, node: usize, cause: &Cause) {
        lock(&self.by_word).values().for_each(|handler| handler.on_departure(node, cause));
    }

    /// An error concerns one call alone. Returns whether to go on.
    fn serve(&self, request: Request) -> Result<bool> {
        let bytes = request.bytes().to_vec();
        let mut body = &bytes[..];
        let [word] = words::take(&mut body)?;
        let handler = lock(&self.by_word).get(&word).cloned();
        match (word, &self.registry, handler) {
            (STOP, ..) => return Ok(false),
            (PING, ..) => request.reply(&[])?,
            (ENTER, Some(registry), _) => lock(registry).enter(request, body)?,
            (RESERVE, Some(registry), _) => lock(registry).reserve(request)?,
            (.., Some(handler)) => handler.serve(request, body)?,
            _ => request.fail("it has dropped what the call is for")?,
        }
        Ok(true)
    }
}

pub struct Service {
    name: String,
    process: u32,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub fn start(name: &str, handlers: Arc<Handlers>) -> Result<Self> {
        let server = Server::bind(name)?;
        let serve = move || while server.receive().is_ok_and(|request| handlers.serve(request).unwrap_or(true)) {};
        Ok(Self {
            name: name.to_owned(),
            process: std::process::id(),
            thread: Some(port::spawn_thread("tollfree-serve", serve)?),
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let thread = self.thread.take();
        // The thread does not exist in a forked child.
        let own = (self.process == std::process::id()).then(|| shielded(|| Client::connect(&self.name)));
        match own.and_then(Result::ok) {
            Some(own) if shielded(|| own.start(&words::pack(&[STOP])).is_ok()) => port::join_thread(thread),
            _ => std::mem::forget(thread),
        }
    }
}
