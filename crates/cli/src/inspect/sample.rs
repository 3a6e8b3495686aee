//! One process at one moment, and its form in JSON.

use std::collections::HashMap;
use std::ptr;

use serde_json::{Value, json};
use tollfree_observe::{Connection, Counts, Reason, Snapshot, Sockets};

use super::{Addresses, Ends, GroupSample, Target};
use crate::text::{self, printable};

pub struct Sample {
    pub pid: u32,
    pub name: String,
    pub sockets: Option<Snapshot>,
    pub groups: Vec<GroupSample>,
    ends: HashMap<i32, Ends>,
}

impl Sample {
    pub fn take_all(targets: &[Target]) -> Vec<Self> {
        Self::take_each(targets, Some(Addresses::default()))
    }

    /// The same with no addresses, which take most of the time.
    pub fn take_counts(targets: &[Target]) -> Vec<Self> {
        Self::take_each(targets, None)
    }

    fn take_each(targets: &[Target], mut addresses: Option<Addresses>) -> Vec<Self> {
        let mut children = HashMap::<_, Vec<_>>::new();
        for found in targets.iter().flat_map(|target| &target.sockets) {
            children.entry(found.page.parent()).or_default().push(&*found.page);
        }
        targets.iter().map(|target| Self::take(target, &children, addresses.as_mut())).collect()
    }

    /// `children` has the pages that report to each page, by its inode.
    fn take<'a>(
        target: &'a Target,
        children: &HashMap<u64, Vec<&'a Sockets>>,
        addresses: Option<&mut Addresses>,
    ) -> Self {
        let living = |page: &Sockets| {
            let found = target.sockets.iter().find(|found| ptr::eq(&*found.page, page));
            found.and_then(|found| children.get(&found.inode)).cloned().unwrap_or_default()
        };
        let mut sockets = Snapshot::with_ended_children(target.sockets.iter().map(|found| &*found.page), living);
        sockets.iter_mut().for_each(|sockets| sockets.connections.sort_by_key(|connection| connection.fd));
        let numbers = sockets.iter().flat_map(|sockets| &sockets.connections).map(|connection| connection.fd);
        let table = numbers.clone().next().and_then(|_| addresses?.table(target.pid));
        let ends = numbers.filter_map(|fd| Some((fd, table?.get(&target.files.socket(fd)?)?.clone()))).collect();
        let groups = target.groups.iter().map(|found| GroupSample::take(&found.page)).collect();
        Self { pid: target.pid, name: target.name.clone(), sockets, groups, ends }
    }

    pub fn title(&self) -> String {
        text::title(&self.name, self.pid)
    }

    pub fn connections(&self) -> &[Connection] {
        self.sockets.as_ref().map_or(&[], |sockets| &sockets.connections)
    }

    pub fn promoted(&self) -> usize {
        self.connections().iter().filter(|connection| connection.reason.is_none()).count()
    }

    pub fn totals(&self) -> Counts {
        self.sockets.as_ref().map(|sockets| sockets.totals).unwrap_or_default()
    }

    pub fn ends(&self, fd: i32) -> Ends {
        self.ends.get(&fd).cloned().unwrap_or_default()
    }

    /// A connection's addresses, for a table.
    pub fn route(&self, fd: i32) -> String {
        match self.ends.get(&fd) {
            Some(Ends { local: Some(local), remote: Some(remote) }) => format!("{local} > {remote}"),
            Some(Ends { local: Some(name), .. }) => printable(name),
            Some(_) => "unix".into(),
            None => "-".into(),
        }
    }

    /// `json!` would copy each value that it is given, so the large ones are moved in afterwards.
    pub fn json(&self) -> Value {
        let connection = |connection: &Connection| {
            let (Ends { local, remote }, reason) = (self.ends(connection.fd), connection.reason);
            let mut object = json!({
                "fd": connection.fd,
                "local": local,
                "remote": remote,
                "state": if reason.is_none() { "promoted" } else { "kernel" },
                "reason": reason.map(Reason::id),
                "explanation": reason.map(|reason| reason.to_string()),
            });
            object["counts"] = counts(&connection.counts);
            object
        };
        let sockets = self.sockets.as_ref().map(|sockets| {
            let closed = sockets.closed.iter().map(|&(reason, count)| (reason.map_or("promoted", Reason::id), count));
            let mut object = json!({
                "on": !sockets.off,
                "spin": if sockets.spin { "auto" } else { "off" },
                "ring_memory_bytes": sockets.memory,
                "totals": counts(&sockets.totals),
                "closed": closed.collect::<Value>(),
            });
            object["connections"] = sockets.connections.iter().map(connection).collect();
            object
        });
        let groups: Value = self.groups.iter().map(GroupSample::json).collect();
        let mut object = json!({"pid": self.pid, "name": self.name, "groups": groups});
        object["sockets"] = sockets.into();
        object
    }
}

fn counts(counts: &Counts) -> Value {
    json!({
        "ring_in_bytes": counts.ring_in,
        "ring_out_bytes": counts.ring_out,
        "kernel_in_bytes": counts.kernel_in,
        "kernel_out_bytes": counts.kernel_out,
        "doorbells": counts.doorbells,
        "spin_ns": counts.spin_ns,
        "spills": counts.spills,
    })
}
