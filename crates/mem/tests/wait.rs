//! The waiting policy, on made-up outcomes.

use tollfree_mem::clock::{MICRO, MILLI, Nanos};
use tollfree_mem::sleep::{Nap, Naps, Rung, Sleeper};
use tollfree_mem::wait::{Peer, Plan, Policy};

/// How many of 10,000 waits try something other than sleep, when each try ends like this.
fn tries(policy: &mut Policy, peer: Peer, found: bool, took: Nanos) -> usize {
    let mut wait = || {
        let plan = policy.plan(peer);
        policy.learn(plan, found, took);
        plan != Plan::Sleep
    };
    (0..10_000).filter(|_| wait()).count()
}

#[test]
fn it_spins_only_for_a_peer_that_is_awake_elsewhere() {
    let plan = |peer| Policy::default().plan(peer);
    assert_eq!((plan(Peer::Absent), plan(Peer::Here)), (Plan::Sleep, Plan::Yield));
    assert!(matches!((plan(Peer::Running), plan(Peer::Waking)), (Plan::Spin(short), Plan::Spin(long)) if short < long));
}

#[test]
fn failed_spins_become_rare_and_spinning_returns_with_the_load() {
    let mut policy = Policy::default();
    assert!(tries(&mut policy, Peer::Running, false, 50 * MICRO) < 25);
    assert!(tries(&mut policy, Peer::Running, true, MICRO) > 8_900);
}

#[test]
fn slow_yields_become_rare_even_when_they_find_something() {
    assert!(tries(&mut Policy::default(), Peer::Here, true, 3 * MILLI) < 15);
    assert_eq!(tries(&mut Policy::default(), Peer::Here, true, MICRO), 10_000);
}

#[test]
fn a_bell_covers_only_the_same_nap_of_the_same_known_process() {
    let (mut naps, mut rung) = (Naps::default(), Rung::default());
    let nap = naps.fresh();
    for (process, nap) in [(7, nap), (0, nap), (6, Nap::ALWAYS)] {
        rung.record(process, nap);
    }
    assert!(rung.covers(7, nap));
    assert!(!rung.covers(7, naps.fresh()) && !rung.covers(11, nap) && !rung.covers(0, nap));
    assert!(!rung.covers(6, Nap::ALWAYS));
}

#[test]
fn a_second_sleeper_keeps_the_bell_when_the_first_leaves() {
    let (sleeper, mut naps) = (Sleeper::default(), Naps::default());
    let first = naps.fresh();
    assert!(sleeper.announce(first) && !sleeper.announce(naps.fresh()));
    assert!(!sleeper.retract(first));
    assert_eq!((sleeper.claim(), sleeper.claim()), (Some(Nap::ALWAYS), None));
}
