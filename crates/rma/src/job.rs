//! How the nodes of a job learn each other's addresses: each calls a server of node 0's, which answers when all have.
//!
//! The server stays, so a node that is started again gets the same answer at once. In case that is node 0, every other
//! node keeps a call with the whole answer pending there, and makes it again when it fails.
//!
//! Such a reminder must not reach node 0 of a new job. The job's id sees to that, in the handshake and in the names on
//! one host. Without an id, a new job looks like a restart until its other nodes come, so reminders wait for [`GRACE`].
//!
//! A node that is refused while its number is vacant will never come, so its refusal fails every node that waits.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tollfree_fiber::lock;
use tollfree_fiber::sync::Mutex;

use crate::address::NOWHERE;
use crate::error::invalid;
use crate::network::members::{JOINED, OTHER_SECRET, REFUSED, ROOT};
use crate::network::process;
use crate::network::settings::{resolve, secret, settings};
use crate::rank::{self, Rank};
use crate::rpc::client::Client;
use crate::rpc::server::{Request, Server};
use crate::threads;

/// The last part is the version of the messages.
const NAME: &str = "tollfree.nodes.3";
const JOIN_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How often a node looks for a node 0 that has died.
const REMINDER_INTERVAL: Duration = Duration::from_secs(1);
/// In a job that has no id, how long fresh nodes have to claim their numbers before survivors are believed.
const GRACE: Duration = Duration::from_secs(3);
/// How often node 0 looks for refusals by the handshake, while nodes wait.
const REFUSAL_INTERVAL: Duration = Duration::from_millis(50);

/// A node's number, how many it takes there to be, and its address.
type Arrival = (usize, usize, SocketAddr);

/// Where this process listens, if it does.
pub fn own_address() -> Result<Option<SocketAddr>> {
    if settings()?.listens() { Ok(process::start(None)?.address()) } else { Ok(None) }
}

/// Where node 0 listens, if the environment says so.
pub fn root_address() -> Result<Option<SocketAddr>> {
    settings()?.root.as_deref().map(resolve).transpose()
}

pub fn join() -> Result<(usize, Vec<SocketAddr>)> {
    let settings = settings()?;
    let &Rank { node: id, count, .. } = Rank::joining()?;
    if rank::is_spawned() {
        return Err(invalid("a node that another node has started joins by `Job::join`"));
    }
    if settings.root.is_none() && count > 1 {
        return Err(invalid(format!(
            "the {count} nodes need a place to meet: set TOLLFREE_ROOT to node 0's HOST:PORT"
        )));
    }
    let own = own_address()?.unwrap_or(NOWHERE);
    let Some(root) = &settings.root else { return Ok((0, vec![own])) };
    if JOINED.get().is_none() {
        if id == 0 {
            start_bootstrap_server(count, if settings.job_id.is_some() { Duration::ZERO } else { GRACE })?;
        }
        let (root, arrival) = (resolve(root)?, (id, count, own));
        ROOT.get_or_init(|| root);
        if JOINED.set(report(root, arrival)?).is_ok() && id > 0 {
            threads::spawn("tollfree-nodes", move || remind(root, arrival, JOINED.wait()))?;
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
            Err(error) if is_early(&error) && start.elapsed() < JOIN_TIMEOUT => {
                tollfree_fiber::sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), LONGEST_PAUSE))?;
            }
            connected => break connected.map_err(explain)?,
        }
    };
    call(&client, arrival, &[]).map_err(explain)
}

/// Tells node 0 what this node knows, and waits for every node's address.
fn call(client: &Client, arrival: Arrival, all: &[SocketAddr]) -> Result<Vec<SocketAddr>> {
    // On one host, no handshake has compared the secrets.
    client.call_value(&(secret()?.fingerprint(), arrival, all))
}

fn remind(root: SocketAddr, arrival: Arrival, all: &[SocketAddr]) {
    let address = format!("{root}/{NAME}");
    loop {
        // A short job is over before it pays for this.
        std::thread::sleep(REMINDER_INTERVAL);
        // It returns only if node 0 has gone, or is another job's.
        let _ = Client::connect(&address).and_then(|client| call(&client, arrival, all));
    }
}

fn start_bootstrap_server(count: usize, grace: Duration) -> Result<()> {
    static IS_STARTED: Mutex<bool> = Mutex::new(false);
    let mut is_started = IS_STARTED.lock();
    if !*is_started {
        let server = Server::bind(NAME)?;
        threads::spawn("tollfree-nodes", move || serve(&server, count, grace))?;
        *is_started = true;
    }
    Ok(())
}

/// A node's call.
struct Report {
    arrival: Arrival,
    /// Every node's address, if it has joined before. The call is then a reminder, and is left pending.
    all: Vec<SocketAddr>,
    request: Request,
}

impl Report {
    /// Fails a call that is none of this job's.
    fn read(request: Request) -> Option<Self> {
        let own = secret().ok().map(|secret| secret.fingerprint());
        let why = match request.value::<(u128, Arrival, Vec<SocketAddr>)>() {
            Ok((fingerprint, arrival, all)) if Some(fingerprint) == own => return Some(Self { arrival, all, request }),
            Ok((_, (id, ..), all)) => {
                if all.is_empty() {
                    *lock(&REFUSED) = Some((id, OTHER_SECRET));
                }
                OTHER_SECRET.to_owned()
            }
            Err(error) => error.to_string(),
        };
        let _ = request.fail(&why);
        None
    }

    /// Enters all that the node knows, or nothing.
    fn enter(&self, addresses: &mut Vec<Option<SocketAddr>>) -> std::result::Result<usize, String> {
        let mut entered = addresses.clone();
        let id = enter(&mut entered, self.arrival)?;
        for (other, &address) in self.all.iter().enumerate() {
            enter(&mut entered, (other, self.all.len(), address))?;
        }
        *addresses = entered;
        Ok(id)
    }
}

/// An answer fails only if its node has gone, which concerns nobody else.
fn serve(server: &Server, count: usize, grace: Duration) {
    let (mut addresses, mut waiting) = (vec![None; count], Vec::<(usize, Request)>::new());
    let (mut end, mut reminders) = (Instant::now(), BTreeMap::new());
    let (end_of_grace, mut unread) = (end + grace, Vec::<Report>::new());
    let mut refusal = None;
    loop {
        let next_look = end.min(Instant::now() + REFUSAL_INTERVAL);
        let alarms = [(!waiting.is_empty()).then_some(next_look), (!unread.is_empty()).then_some(end_of_grace)];
        let next = match alarms.into_iter().flatten().min() {
            Some(alarm) => tollfree_fiber::with_deadline(alarm, || server.receive()),
            None => server.receive(),
        };
        unread.extend(next.ok().and_then(Report::read));
        let is_grace_over = Instant::now() >= end_of_grace;
        for report in unread.extract_if(.., |report| is_grace_over || report.all.is_empty()) {
            if waiting.is_empty() {
                end = Instant::now() + JOIN_TIMEOUT;
            }
            match report.enter(&mut addresses) {
                Ok(id) if report.all.is_empty() => waiting.push((id, report.request)),
                Ok(id) => drop(reminders.insert(id, report.request)),
                Err(why) => {
                    if report.all.is_empty() {
                        refusal = Some((report.arrival.0, why.clone()));
                    }
                    drop(report.request.fail(&why));
                }
            }
        }
        let by_handshake = lock(&REFUSED).take().map(|(id, why)| (id, why.to_owned()));
        refusal = by_handshake.or(refusal).filter(|&(id, _)| addresses.get(id).is_none_or(Option::is_none));
        // Node 0 hears last, since it may then exit.
        waiting.sort_by_key(|(id, _)| *id == 0);
        if let Some(all) = addresses.iter().copied().collect::<Option<Vec<_>>>() {
            waiting.drain(..).for_each(|(_, request)| drop(request.reply_value(&all)));
        } else if let Some((id, why)) = refusal.take_if(|_| waiting.last().is_some_and(|(id, _)| *id == 0)) {
            waiting.drain(..).for_each(|(_, request)| drop(request.fail(&format!("node {id} was refused: {why}"))));
        } else if Instant::now() >= end {
            let missing: Vec<_> = (0..count).filter(|&id| addresses[id].is_none()).collect();
            let why = format!("nodes {missing:?} have not come within {} s", JOIN_TIMEOUT.as_secs());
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
