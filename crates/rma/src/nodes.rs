//! The processes of a job.

use std::io::Result;
use std::net::SocketAddr;

use crate::job;

/// The processes of a job, numbered from zero, and where each listens. Several need the cargo feature `fabric`.
///
/// `tollfree launch`, `mpirun` or `srun` numbers the processes. They meet at `TOLLFREE_ROOT`, where node 0 listens.
///
/// A node greets the next one, which is itself in a job of one:
///
/// ```
/// # mod tollfree { pub use tollfree_rma as mem; }
/// use tollfree::mem::{Access, Import, Nodes, Region};
///
/// let inbox = Region::new(4096, Access::ReadWrite)?;
/// inbox.export("inbox")?;
/// let nodes = Nodes::join()?;
///
/// let next = nodes.addresses()[(nodes.id() + 1) % nodes.count()];
/// Import::open(&format!("{next}/inbox"))?.notify(0, b"hello", 0)?;
/// inbox.wait()?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Nodes {
    id: usize,
    addresses: Vec<SocketAddr>,
}

impl Nodes {
    /// Waits until every node has called this: two minutes for node 0, and then two for the rest. What they exported
    /// before can then be imported.
    ///
    /// A process that is started alone is a job of one. Unless it listens, its address is `0.0.0.0:0`, which stands for
    /// this host. Later calls return at once.
    ///
    /// # Errors
    ///
    /// The text names the variable that is missing or wrong, the node that was refused and why, or the nodes that have
    /// not come.
    pub fn join() -> Result<Self> {
        job::join().map(|(id, addresses)| Self { id, addresses })
    }

    /// This process's number.
    pub fn id(&self) -> usize {
        self.id
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.addresses.len()
    }

    /// Each node's address, by its number. Its exports are at `ADDRESS/NAME`.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }
}
