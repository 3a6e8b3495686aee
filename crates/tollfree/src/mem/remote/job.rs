//! How the nodes of a job learn each other's addresses: each calls a server of node 0's, which answers when all have.
//!
//! The server stays, so a node that is started again gets the same answer at once. In case that is node 0, every other
//! node keeps a call with the whole answer pending there, and makes it again when it fails.

use std::collections::BTreeMap;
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
const NAME: &str = "tollfree.nodes.2";
const PATIENCE: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How often a node looks for a node 0 that has died.
const VIGIL: Duration = Duration::from_secs(1);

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
        let (root, arrival) = (resolve(root)?, (id, count, own));
        if JOINED.set(report(root, arrival)?).is_ok() && id > 0 {
            door::spawn("tollfree-nodes", move || remind(root, arrival, JOINED.wait()))?;
        }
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
    client.call_value(&(arrival, &[] as &[SocketAddr])).map_err(explain)
}

fn remind(root: SocketAddr, arrival: Arrival, all: &[SocketAddr]) {
    let address = format!("{root}/{NAME}");
    loop {
        // A short job is over before it pays for this.
        std::thread::sleep(VIGIL);
        // It returns only if node 0 has gone, or is another job's.
        let _ = Client::connect(&address).and_then(|client| client.call_value::<_, ()>(&(arrival, all)));
    }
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
    let (mut end, mut reminders) = (Instant::now(), BTreeMap::new());
    loop {
        let next = if waiting.is_empty() { server.receive() } else { crate::with_deadline(end, || server.receive()) };
        if let Ok(request) = next {
            if waiting.is_empty() {
                end = Instant::now() + PATIENCE;
            }
            match admit(&mut addresses, &request) {
                Ok((id, false)) => waiting.push((id, request)),
                Ok((id, true)) => drop(reminders.insert(id, request)),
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

/// Enters all that a node knows, or nothing. Returns its number, and whether it has joined before.
fn admit(addresses: &mut Vec<Option<SocketAddr>>, request: &Request) -> std::result::Result<(usize, bool), String> {
    let (arrival, all): (Arrival, Vec<SocketAddr>) = request.value().map_err(|error| error.to_string())?;
    let mut entered = addresses.clone();
    let id = enter(&mut entered, arrival)?;
    for (other, &address) in all.iter().enumerate() {
        enter(&mut entered, (other, all.len(), address))?;
    }
    *addresses = entered;
    Ok((id, !all.is_empty()))
}

fn enter(addresses: &mut [Option<SocketAddr>], (id, count, address): Arrival) -> std::result::Result<usize, String> {
    let expected = addresses.len();
    let place = addresses.get_mut(id).filter(|_| count == expected);
    match *place.ok_or_else(|| format!("it has {expected} nodes, not {count}"))?.get_or_insert(address) {
        known if known == address => Ok(id),
        known => Err(format!("that node is at {known} already")),
    }
}
