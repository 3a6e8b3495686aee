//! Arguments that stay where they are.

use std::collections::VecDeque;
use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tollfree_fiber::lock;

use crate::error::{invalid, out_of_bounds};
use crate::import::Import;
use crate::network::directory;
use crate::peer::Peer;
use crate::region::Region;

/// How many of one client's regions a server keeps imported.
const KEPT: usize = 16;
/// How long a client that does not answer can hold the server up.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// Stands for part of a client's region in a request. The server [opens](super::Request::open) it, and then fetches
/// from it or sends into it, as far as the region's rule and rights let that server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    address: String,
    offset: usize,
    len: usize,
}

impl Extent {
    /// Stands for `range` of a region that is exported by name.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the range is out of bounds, or the region has no name.
    pub fn new(region: &Region, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > region.len() {
            return Err(out_of_bounds(range.start, range.len(), region.len()));
        }
        let address = region.address().ok_or_else(|| invalid("an extent needs a region that is exported by name"))?;
        directory::share_with_servers(&address);
        Ok(Self { address, offset: range.start, len: range.len() })
    }
}

impl Serialize for Extent {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        (&self.address, self.offset, self.len).serialize(serializer)
    }
}

impl<'a> Deserialize<'a> for Extent {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(|(address, offset, len)| Self { address, offset, len })
    }
}

/// A client's regions that the server imported, the latest last.
#[derive(Default)]
pub(crate) struct Imports(Mutex<VecDeque<(String, Import)>>);

impl Imports {
    pub fn open(&self, extent: &Extent, client: Peer) -> Result<Import> {
        let mut kept = lock(&self.0);
        kept.retain(|(_, import)| !import.has_ended());
        let known = kept.iter().rfind(|(address, _)| *address == extent.address).map(|(_, import)| import.clone());
        drop(kept);
        let end = || Instant::now() + IMPORT_TIMEOUT;
        // A name may since have been given to another region, and another host has to be asked.
        let is_current = |import: &Import| match client.is_remote() {
            true => tollfree_fiber::with_deadline(end(), || import.fetch(0, &mut [])),
            false => Ok(()),
        };
        match known.map(|import| is_current(&import).map(|()| import)) {
            Some(Err(error)) if error.kind() == ErrorKind::BrokenPipe => {}
            Some(known) => return known?.narrow(extent.offset, extent.len),
            None => {}
        }
        let import = tollfree_fiber::with_deadline(end(), || Import::open_from(&extent.address, client))?;
        let mut kept = lock(&self.0);
        if kept.len() == KEPT {
            kept.pop_front();
        }
        kept.push_back((extent.address.clone(), import.clone()));
        import.narrow(extent.offset, extent.len)
    }
}
