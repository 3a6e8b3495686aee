//! The waiting policy, on made-up outcomes.

use tollfree_shm::policy::{Peer, Plan, Policy};
use tollfree_shm::sleep::{Notified, SleepToken, Sleeper, Tokens};
use tollfree_sys::clock::{MICRO, MILLI, Nanos};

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
fn a_slow_yield_is_the_last_even_if_it_finds_something() {
    assert_eq!([3 * MILLI, MICRO].map(|took| tries(&mut Policy::default(), Peer::Here, true, took)), [1, 10_000]);
}

#[test]
fn it_yields_again_only_once_no_sleep_has_been_slow_for_a_while() {
    let yields_again = |slow_every| {
        let mut policy = Policy::default();
        policy.learn(Plan::Yield, true, 3 * MILLI);
        (0..10_000).any(|count| {
            policy.slept(if count % slow_every == 0 { 3 * MILLI } else { 20 * MICRO }, count * 50 * MICRO);
            policy.plan(Peer::Here) == Plan::Yield
        })
    };
    assert_eq!([100, 1000].map(yields_again), [false, true]);
}

#[test]
fn after_a_long_sleep_it_spins_only_once_two_have_been_short() {
    let mut policy = Policy::default();
    let spins = [MILLI, MICRO, MILLI, MICRO, MICRO].map(|took| {
        policy.slept(took, 100 * MILLI);
        policy.plan(Peer::Running) != Plan::Sleep
    });
    assert_eq!(spins, [false, false, false, false, true]);
}

#[test]
fn a_wait_for_several_does_not_spin_in_the_way_of_one_of_them() {
    let among = |peers: &[Peer]| Peer::among(peers.iter().copied());
    assert_eq!(among(&[Peer::Running, Peer::Here, Peer::Waking]), Peer::Here);
    assert_eq!((among(&[Peer::Absent, Peer::Waking, Peer::Running]), among(&[])), (Peer::Running, Peer::Absent));
}

#[test]
fn a_wake_up_covers_only_the_same_sleep_of_the_same_known_process() {
    let (tokens, notified) = (Tokens::default(), Notified::default());
    let token = tokens.fresh();
    for (process, token) in [(7, token), (0, token), (6, SleepToken::ALWAYS)] {
        notified.insert(process, token);
    }
    assert!(notified.contains(7, token));
    assert!(!notified.contains(7, tokens.fresh()) && !notified.contains(11, token) && !notified.contains(0, token));
    assert!(!notified.contains(6, SleepToken::ALWAYS));
}

#[test]
fn a_second_sleeper_keeps_its_wake_up_when_the_first_leaves() {
    let (sleeper, tokens) = (Sleeper::default(), Tokens::default());
    let first = tokens.fresh();
    [first, tokens.fresh()].into_iter().for_each(|token| sleeper.announce(token));
    assert!(!sleeper.retract(first));
    assert_eq!((sleeper.claim(), sleeper.claim()), (Some(SleepToken::ALWAYS), None));
}
