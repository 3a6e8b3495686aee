//! Atomic updates of another node's words, and regions within a job.

use std::io::ErrorKind::{BrokenPipe, InvalidInput, ReadOnlyFilesystem};

use tollfree::job::{Reduction, Update};
use tollfree::mem::{Access, Region};

use crate::nodes::*;
use crate::support::*;

#[test]
fn updates_from_all_hosts_and_the_exporter_are_atomic() {
    everywhere(3, |job| {
        const ROUNDS: u64 = 300;
        let (team, region) = (job.all(), Region::new(64, Access::ReadWrite).unwrap());
        region.export(&job.name("words")).unwrap();
        let import = job.open(0, "words").unwrap();
        let update = |offset, update| {
            if job.node() == 0 { region.update(offset, update) } else { import.update(offset, update) }
        };
        let mut tickets = [0];
        for _ in 0..ROUNDS {
            tickets[0] += update(0, Update::Add(1)).unwrap();
            let mut seen = 0;
            while let found = update(8, Update::CompareSwap(seen, seen + 1)).unwrap()
                && found != seen
            {
                seen = found;
            }
        }
        team.all_reduce(&mut tickets, Reduction::Sum).unwrap();
        assert_eq!((tickets[0], update(8, Update::Add(0)).unwrap()), ((0..3 * ROUNDS).sum(), 3 * ROUNDS));

        let steps =
            [Update::Swap(12), Update::And(6), Update::Or(3), Update::Xor(5), Update::Add(u64::MAX), Update::Or(0)];
        assert_eq!(steps.map(|step| update(16 + 8 * job.node(), step).unwrap()), [0, 12, 4, 7, 2, 1]);
        fails(update(4, Update::Add(1)), InvalidInput, "no multiple of 8");
        fails(update(64, Update::Add(1)), InvalidInput, "out of bounds");
        team.barrier().unwrap();
    });
}

#[test]
fn peers_and_failures_name_their_nodes() {
    everywhere(3, |job| {
        let (team, [inbox, fixed]) =
            (job.all(), [Access::ReadWrite, Access::Read].map(|access| Region::new(8, access).unwrap()));
        if job.node() == 0 {
            // The others are waiting for the name by now, or will find it.
            let_others_sleep();
            inbox.export(&job.name("inbox")).and_then(|()| fixed.export(&job.name("fixed"))).unwrap();
            for notification in [inbox.wait().unwrap(), inbox.wait().unwrap()] {
                assert_eq!(notification.sender().node(), Some(notification.word() as usize));
            }
            team.barrier().unwrap();
            job.receive(Some(2), None, &mut []).and_then(|_| job.send(1, 0, &[])).unwrap();
            assert_eq!(inbox.wait().unwrap_err().to_string(), "an importer (node 1) died");
            inbox.unexport().unwrap();
            return job.team([0, 2]).and_then(|team| team.barrier().and_then(|()| team.barrier())).unwrap();
        }
        let import = job.open(0, "inbox").unwrap();
        import.notify(0, &[], job.node() as u64).unwrap();
        fails(job.open(0, "fixed").unwrap().update(0, Update::Add(1)), ReadOnlyFilesystem, "read-only");
        waits(|| job.open(0, "never"));
        team.barrier().unwrap();
        if job.node() == 1 {
            job.receive(Some(0), None, &mut []).unwrap();
            die();
        }
        job.send(0, 0, &[]).unwrap();
        let team = job.team([0, 2]).unwrap();
        team.barrier().unwrap();
        fails(import.update(0, Update::Add(1)), BrokenPipe, "node 0: the region was unexported");
        team.barrier().unwrap();
    });
}
