//! How the nodes of a job learn each other's addresses: each calls a server of node 0's, which answers when all have.
//!
//! The server stays, so a node that is started again gets the same answer at once.

use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::process;
use super::settings::{resolve, settings};
use crate::mem::door;
use crate::mem::error::invalid;
use crate::rpc::{Client, Request, Server};
use crate::sync::Mutex;

/// The last part is the version of the messages.
const NAME: &str = "tollfree.nodes.1";
const PATIENCE: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A node's number, how many it takes there to be, and its address.
type Arrival = (usize, usize, SocketAddr);

pub fn join() -> Result<(usize, Vec<SocketAddr>)> {
    static JOINED: OnceLock<Vec<SocketAddr>> = OnceLock::new();
    let settings = settings()?;
    let (id, count) = settings.rank()?;
    if settings.root.is_none() && count > 1 {
        return Err(invalid(format!(
            "the {count} nodes need a place to meet: set TOLLFREE_ROOT to node 0's HOST:PORT"
        )));
    }
    let own = process::start(None)?.address().ok_or_else(process::no_address)?;
    let Some(root) = &settings.root else { return Ok((0, vec![own])) };
    if JOINED.get().is_none() {
        if id == 0 {
            open_office(count)?;
        }
        let addresses = report(resolve(root)?, (id, count, own))?;
        JOINED.get_or_init(|| addresses);
    }
    Ok((id, JOINED.wait().clone()))
}

fn report(root: SocketAddr, arrival: Arrival) -> Result<Vec<SocketAddr>> {
    let (start, address) = (Instant::now(), format!("{root}/{NAME}"));
    let explain = |error: Error| match error.kind() {
        ErrorKind::TimedOut => error,
        _ if error.raw_os_error() == Some(libc::ECANCELED) => error,
        kind => Error::new(kind, format!("node {} cannot join the job at {root}: {error}", arrival.0)),
    };
    let is_early = |error: &Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::HostUnreachable);
    let client = loop {
        match Client::connect(&address) {
            Err(error) if is_early(&error) && start.elapsed() < PATIENCE => {
                crate::sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), LONGEST_PAUSE))?;
            }
            connected => break connected.map_err(explain)?,
        }
    };
    client.call_value(&arrival).map_err(explain)
}

fn open_office(count: usize) -> Result<()> {
    static IS_OPEN: Mutex<bool> = Mutex::new(false);
    let mut is_open = IS_OPEN.lock();
    if !*is_open {
        let server = Server::bind(NAME)?;
        door::spawn("tollfree-nodes", move || serve(&server, count))?;
        *is_open = true;
    }
    Ok(())
}

/// An answer fails only if its node has gone, which concerns nobody else.
fn serve(server: &Server, count: usize) {
    let (mut addresses, mut waiting) = (vec![None; count], Vec::<(usize, Request)>::new());
    let mut end = Instant::now();
    loop {
        let next = if waiting.is_empty() { server.receive() } else { crate::with_deadline(end, || server.receive()) };
        if let Ok(request) = next {
            if waiting.is_empty() {
                end = Instant::now() + PATIENCE;
            }
            match request.value().map_err(|error| error.to_string()).and_then(|arrival| enter(&mut addresses, arrival))
            {
                Ok(id) => waiting.push((id, request)),
                Err(why) => drop(request.fail(&why)),
            }
        }
        // Node 0 hears last, since it may then exit.
        waiting.sort_by_key(|(id, _)| *id == 0);
        if let Some(all) = addresses.iter().copied().collect::<Option<Vec<_>>>() {
            waiting.drain(..).for_each(|(_, request)| drop(request.reply_value(&all)));
        } else if Instant::now() >= end {
            let missing: Vec<_> = (0..count).filter(|&id| addresses[id].is_none()).collect();
            let why = format!("nodes {missing:?} have not come within {} s", PATIENCE.as_secs());
            waiting.drain(..).for_each(|(_, request)| drop(request.fail(&why)));
        }
    }
}

fn enter(addresses: &mut [Option<SocketAddr>], (id, count, address): Arrival) -> std::result::Result<usize, String> {
    let expected = addresses.len();
    let place = addresses.get_mut(id).filter(|_| count == expected);
    match *place.ok_or_else(|| format!("it has {expected} nodes, not {count}"))?.get_or_insert(address) {
        known if known == address => Ok(id),
        known => Err(format!("that node is at {known} already")),
    }
}
