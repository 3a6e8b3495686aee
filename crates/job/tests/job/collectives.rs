//! Barrier, broadcast, reductions, gather and all-to-all.

use std::io::ErrorKind::{BrokenPipe, InvalidInput, Other};

use tollfree::job::{Job, Reduction, Team};
use tollfree::mem::{Access, Region};

use crate::nodes::*;
use crate::support::*;

/// Each of the three ways in which a payload travels, and none.
const LENS: [usize; 4] = [0, 5, 2_001, 20_003];

fn values(node: usize, len: usize) -> Vec<i64> {
    (0..len).map(|index| (index as i64 % 7 - 3) * (node as i64 + 1) + node as i64).collect()
}

fn check_all(team: &Team, len: usize) {
    let (nodes, own) = (team.nodes(), team.nodes()[team.place()]);
    let (root, bytes) = (nodes[len % nodes.len()], 8 * len);
    team.barrier().unwrap();

    let mut buffer = pattern(own as u64, bytes);
    team.broadcast(root, &mut buffer).unwrap();
    assert!(buffer == pattern(root as u64, bytes));

    let folded = |combine: fn(i64, i64) -> i64| {
        let zip = |sums: Vec<i64>, more: Vec<i64>| sums.into_iter().zip(more).map(|(a, b)| combine(a, b)).collect();
        nodes.iter().map(|&node| values(node, len)).reduce(zip).unwrap()
    };
    let (mut to_root, mut to_all) = (values(own, len), values(own, len));
    team.reduce(root, &mut to_root, Reduction::Max).unwrap();
    assert!(to_root == if own == root { folded(i64::max) } else { values(own, len) });
    team.all_reduce(&mut to_all, Reduction::Sum).unwrap();
    assert!(to_all == folded(i64::wrapping_add));

    let mut buffer = vec![0; if own == root { nodes.len() * bytes } else { 0 }];
    team.gather(root, &pattern(own as u64, bytes), &mut buffer).unwrap();
    let blocks = |seed: &dyn Fn(usize) -> usize| {
        nodes.iter().map(|&node| pattern(seed(node) as u64, bytes)).collect::<Vec<_>>().concat()
    };
    assert!(own != root || buffer == blocks(&|node| node));

    let mut buffer = vec![0; nodes.len() * bytes];
    team.all_to_all(&blocks(&|to| 16 * own + to), &mut buffer).unwrap();
    assert!(buffer == blocks(&|from| 16 * from + own));
}

#[test]
fn teams_of_every_size_get_the_right_answers() {
    everywhere(7, |job| {
        for first in 0..=job.node() {
            let team = job.team((first..7).rev()).unwrap();
            LENS.into_iter().for_each(|len| check_all(&team, len));
        }
    });
}

#[test]
fn each_reduction_computes_what_it_says_and_floats_are_equal_everywhere() {
    everywhere(3, |job| {
        use Reduction::*;
        let (team, own) = (job.all(), job.node());
        for (reduction, expected) in [(Sum, 23), (Product, 420), (Min, 6), (Max, 10), (And, 2), (Or, 15), (Xor, 11)] {
            let mut value = [[6_u32, 7, 10][own]];
            team.all_reduce(&mut value, reduction).unwrap();
            assert_eq!(value, [expected], "{reduction:?}");
        }
        let mut floats = [[1e16, 1.0, -1e16][own], [0.0, -0.0, f64::NAN][own]];
        team.all_reduce(&mut floats[..1], Sum).and_then(|()| team.all_reduce(&mut floats[1..], Min)).unwrap();
        let mut bits = floats.map(f64::to_bits);
        team.all_reduce(&mut bits, Or).unwrap();
        assert!(bits == floats.map(f64::to_bits) && floats[1] == 0.0);
        fails(team.all_reduce(&mut floats, Xor), InvalidInput, "takes only integers");
    });
}

#[test]
fn a_mismatch_fails_on_every_node_and_the_team_goes_on() {
    everywhere(5, |job| {
        let team = job.all();
        for odd in [0, 3, 4].map(|node| usize::from(node == job.node())) {
            let expect = |result, words| (fails(result, InvalidInput, words), check_all(&team, 5));
            expect(
                if odd == 1 { team.broadcast(0, &mut [0; 50_000]) } else { team.barrier() },
                "a broadcast of 50000 bytes",
            );
            expect(team.broadcast(odd, &mut [0; 8]), "8 bytes from node 1");
            expect(team.all_reduce(&mut vec![0_u32; 3 + 9000 * odd], Reduction::Sum), "(sum) of 9003 u32");
            expect(team.reduce(2, &mut [0.0], [Reduction::Min, Reduction::Max][odd]), "a reduce (maximum) of 1 f64");
            expect(
                team.all_to_all(&[0; 50], &mut [0; 50][odd..]),
                "5 blocks of 10 bytes do not fit into a buffer of 49",
            );
        }
        fails(team.gather(1, &[0; 40_000], &mut []), InvalidInput, "do not fit");
        fails(team.broadcast(5, &mut []), InvalidInput, "node 5, is not in the team");
        fails(team.all_to_all(&[0; 7], &mut [0; 7]), InvalidInput, "cannot be cut into 5");
        fails(job.team([(job.node() + 1) % 5]), InvalidInput, "is not in the team");
        fails(job.team(0..usize::MAX), InvalidInput, "no node 5");
        check_all(&team, 20_003);
    });
}

#[test]
fn a_node_that_gives_up_or_leaves_fails_the_others() {
    everywhere(4, |job| {
        let team = job.all();
        if job.node() == 3 {
            waits(|| team.barrier());
            job.send(0, 0, &[]).unwrap();
            return team.barrier().unwrap();
        }
        if job.node() == 0 {
            job.receive(Some(3), None, &mut []).unwrap();
        }
        blames(team.barrier(), 3, Other, "gave up");
        team.barrier().unwrap();
        blames(team.all_reduce(&mut [1], Reduction::Sum), 3, BrokenPipe, "has left the job");
    });
}

#[test]
fn a_retry_is_never_paired_with_the_next_collective_of_a_node_that_finished() {
    everywhere(2, |job| {
        let (team, mut saw_failure) = (job.all(), false);
        // The two meet by a region, which leaves node 1's link unread.
        let region = Region::new(8, Access::ReadWrite).unwrap();
        region.export(&job.name("turn")).unwrap();
        if job.node() == 0 {
            waits(|| team.all_reduce(&mut [1_u8], Reduction::Or));
            job.open(1, "turn").unwrap().notify(0, &[], 0).unwrap();
        } else {
            region.wait().unwrap();
            // This fails only if its watcher has read the link meanwhile.
            saw_failure = team.all_reduce(&mut [1_u8], Reduction::Or).is_err();
        }
        let mut failed = [u8::from(saw_failure)];
        match team.all_reduce(&mut failed, Reduction::Or) {
            Ok(()) => assert_eq!(failed, [1]),
            error => blames(error, 0, InvalidInput, "failed in the team's last collective"),
        }
        team.barrier().unwrap();
    });
}

/// How many messages all nodes together send in one collective.
fn messages(job: &Job, team: &Team, collective: impl FnOnce()) -> usize {
    let before = job.traffic().messages;
    collective();
    let mut count = [job.traffic().messages - before];
    team.all_reduce(&mut count, Reduction::Sum).unwrap();
    count[0] as usize
}

#[test]
fn on_sixteen_hosts_messages_grow_as_n_log_n() {
    let role = node_role(|job, _| {
        for count in [2, 4, 8, 11, 16].into_iter().filter(|&count| job.node() < count) {
            let (team, log) = (job.team(0..count).unwrap(), count.next_power_of_two().ilog2() as usize);
            let (mut long, mut all) = (vec![1_u8; 9000], vec![0; 16 * 9000]);
            let counts = [
                messages(job, &team, || team.barrier().unwrap()),
                messages(job, &team, || team.broadcast(0, &mut [0; 8]).unwrap()),
                messages(job, &team, || team.all_reduce(&mut [1], Reduction::Sum).unwrap()),
                messages(job, &team, || team.broadcast(0, &mut long).unwrap()),
                messages(job, &team, || team.reduce(0, &mut long, Reduction::Max).unwrap()),
                messages(job, &team, || team.gather(0, &long, &mut all).unwrap()),
                messages(job, &team, || team.all_reduce(&mut long, Reduction::Max).unwrap()),
            ];
            let (meeting, tree) = (count * log, count - 1);
            let most = [meeting, meeting, meeting, meeting + tree, meeting + tree, meeting + tree, 3 * meeting];
            assert!(counts.iter().zip(most).all(|(&sent, most)| (tree..=most).contains(&sent)), "{count}: {counts:?}");
            assert!(counts == most || !count.is_power_of_two());
        }
        check_all(&job.all(), 5);
        check_all(&job.all(), 1100);
    });
    // Without the feature, or root, the same nodes share a host.
    Cluster::new(16).or_else(|| Cluster::new(1)).unwrap().run(&role, 16);
}
