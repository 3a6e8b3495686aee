//! Which node of which job this process is, and how it tells its peers.
//!
//! On one host, a node binds each socket that leads to a peer to an abstract name, its **label**, which the peer reads
//! from the kernel. Between hosts the handshake says the same. Both are claims, and give no rights.

use std::ffi::OsString;
use std::io::Result;
use std::os::fd::AsFd;
use std::sync::{LazyLock, OnceLock};
use std::{env, ops};

use rustix::net::{self, SocketAddrUnix};

use crate::error::invalid;
use crate::random::secret;

/// How many nodes can start together.
pub const MAX_FOUNDERS: usize = 1024;
/// How many numbers a job can give out, to those and to the nodes that it starts.
pub const MAX_NUMBERS: usize = 65_536;
/// It is set for a node that another node has started.
pub const SPAWNED: &str = "TOLLFREE_SPAWNED";

/// The variables in which launchers give a process's number and their count. One that runs inside another comes first.
const RANKS: [[&str; 2]; 4] = [
    ["TOLLFREE_NODE", "TOLLFREE_NODES"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];
/// For each of those launchers, the variables that are the same throughout a job, and differ from the job before.
const JOB_IDS: [&[&str]; 4] =
    [&[], &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"], &["PMI_JOBID"], &["SLURM_JOB_ID", "SLURM_STEP_ID"]];

/// This process's place, if a launcher has numbered it.
static LAUNCHED: LazyLock<Option<Rank>> = LazyLock::new(|| {
    let (node, count) = numbered().ok()??;
    let (job_id, root) = (job_id(), text("TOLLFREE_ROOT"));
    let port = root.and_then(|root| Some(format!("port {}", root.rsplit_once(':')?.1)));
    Some(Rank { node, count, key: hash(job_id.as_ref().or(port.as_ref())?.as_bytes()), job_id })
});
/// Its place, once it has joined a job of one that no launcher has named.
static ALONE: OnceLock<Rank> = OnceLock::new();

/// A node's place in its job.
#[derive(Debug)]
pub struct Rank {
    /// Its number.
    pub node: usize,
    /// How many nodes were started together.
    pub count: usize,
    /// Equal throughout the job, and most likely in no other.
    pub key: u64,
    /// What tells the job from others, unless only its root does.
    pub job_id: Option<String>,
}

impl Rank {
    /// The place of a process that is about to join its job.
    pub fn joining() -> Result<&'static Self> {
        let (node, count) = numbered()?.unwrap_or((0, 1));
        if count > 1 && LAUNCHED.is_none() {
            return Err(invalid(format!(
                "the {count} nodes need a place to meet: set TOLLFREE_ROOT to node 0's HOST:PORT or, if all are on \
                 one host, TOLLFREE_JOB to a text that no other job has"
            )));
        }
        Ok(LAUNCHED.as_ref().unwrap_or_else(|| {
            ALONE.get_or_init(|| {
                let job_id = format!("{:016x}{:016x}", secret(), secret());
                Self { node, count, key: hash(job_id.as_bytes()), job_id: Some(job_id) }
            })
        }))
    }

    pub(crate) fn own() -> Option<&'static Self> {
        LAUNCHED.as_ref().or_else(|| ALONE.get())
    }
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
pub fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |sum, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Whether another node has started this one.
pub fn is_spawned() -> bool {
    raw(SPAWNED).is_some()
}

fn label_prefix(rank: &Rank) -> String {
    format!("tollfree/node/{:016x}/", rank.key)
}

/// Lets the far end of a Unix socket learn which node this is.
pub(crate) fn label(socket: impl AsFd) {
    if let Some(rank) = Rank::own() {
        let label = format!("{}{}/{:016x}", label_prefix(rank), rank.node, secret());
        // Without it, the peer only knows less.
        let _ = SocketAddrUnix::new_abstract_name(label.as_bytes()).and_then(|name| net::bind(socket, &name));
    }
}

/// The node of this job that the far end of a Unix socket claims to be.
pub(crate) fn node_behind(socket: impl AsFd) -> Option<usize> {
    let prefix = label_prefix(Rank::own()?);
    let name = SocketAddrUnix::try_from(net::getpeername(socket).ok()??).ok()?;
    let label = str::from_utf8(name.abstract_name()?).ok()?.strip_prefix(&prefix)?;
    label.split_once('/')?.0.parse().ok().filter(|&node| node < MAX_NUMBERS)
}

/// A setuid program does not take orders from its caller.
#[allow(unsafe_code)] // rustix does not give this entry.
pub(crate) fn raw(name: &str) -> Option<OsString> {
    // SAFETY: it only reads the process's auxiliary vector.
    env::var_os(name).filter(|value| !value.is_empty() && unsafe { libc::getauxval(libc::AT_SECURE) } == 0)
}

pub(crate) fn text(name: &str) -> Option<String> {
    raw(name).map(|value| value.to_string_lossy().trim().to_owned())
}

pub(crate) fn parsed<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    let refusal = |value: &str| invalid(format!("{name} is {value:?}: it must be {expected}"));
    text(name).map(|value| parse(&value).ok_or_else(|| refusal(&value))).transpose()
}

pub(crate) fn job_id() -> Option<String> {
    let launchers = || {
        let launcher = RANKS.iter().position(|[_, count]| raw(count).is_some())?;
        JOB_IDS[launcher].iter().filter_map(|name| text(name)).reduce(|whole, part| format!("{whole}.{part}"))
    };
    text("TOLLFREE_JOB").or_else(launchers)
}

/// This process's number, and how many there are. `None` if it was started alone.
pub(crate) fn numbered() -> Result<Option<(usize, usize)>> {
    let Some([id, count]) = RANKS.into_iter().find(|[_, count]| raw(count).is_some()) else {
        let why = "TOLLFREE_ROOT is set, but no launcher has numbered this process: start it with `tollfree launch`, \
            mpirun or srun, or set TOLLFREE_NODE and TOLLFREE_NODES";
        return if raw("TOLLFREE_ROOT").is_some() { Err(invalid(why)) } else { Ok(None) };
    };
    let number = |name, range: ops::RangeInclusive<usize>| {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        let number = parsed(name, &expected, |value| value.parse().ok().filter(|number| range.contains(number)))?;
        number.ok_or_else(|| invalid(format!("{count} is set, but {name} is not")))
    };
    let count = number(count, 1..=if is_spawned() { MAX_NUMBERS } else { MAX_FOUNDERS })?;
    Ok(Some((number(id, 0..=count - 1)?, count)))
}
