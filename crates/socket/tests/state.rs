//! The transitions of a connection's states, with no socket.

use tollfree_socket::state::{Event, Health, Phase};
use tollfree_sys::Errno;

const EVENTS: [Event; 6] =
    [Event::Established, Event::Demote, Event::Yield, Event::Abort, Event::Drained, Event::Relay];

/// Every phase that some order of events leads to.
fn reachable() -> Vec<Phase> {
    let mut phases = vec![Phase::default()];
    for index in 0.. {
        let Some(&phase) = phases.get(index) else { break };
        for next in EVENTS.map(|event| phase.after(event)) {
            if !phases.contains(&next) {
                phases.push(next);
            }
        }
    }
    phases
}

#[test]
fn no_event_leads_a_demoted_connection_back_to_the_rings() {
    assert_eq!(reachable().len(), 7);
    for (phase, event) in reachable().into_iter().flat_map(|phase| EVENTS.map(|event| (phase, event))) {
        let next = phase.after(event);
        assert!(!phase.is_demoted() || next.is_demoted(), "{event:?} leads from {phase:?} to {next:?}");
        assert!(!phase.is_final() || next == phase, "{event:?} leads from {phase:?} to {next:?}");
    }
}

#[test]
fn rings_are_kept_until_their_bytes_are_accounted_for() {
    for phase in reachable().into_iter().filter(|phase| phase.has_rings()) {
        let endings: Vec<_> = EVENTS.into_iter().filter(|&event| !phase.after(event).has_rings()).collect();
        assert_eq!(endings, [Event::Drained, Event::Relay], "from {phase:?}");
    }
}

#[test]
fn only_a_connection_that_has_yielded_and_drained_is_promoted_afresh() {
    let steps = reachable().into_iter().flat_map(|phase| EVENTS.map(|event| (phase, event)));
    let leading_to =
        |to| Vec::from_iter(steps.clone().filter(|&(phase, event)| phase != to && phase.after(event) == to));
    assert_eq!(leading_to(Phase::Counting), [(Phase::Yielded, Event::Drained)]);
    assert_eq!(leading_to(Phase::Promoted), [(Phase::Counting, Event::Established)]);
    assert_eq!(leading_to(Phase::Yielded), [(Phase::Promoted, Event::Yield)]);
}

#[test]
fn an_error_is_reported_once_and_a_reset_is_never_forgotten() {
    let mut health = Health::default().with_error(Errno::TIMEDOUT);
    assert_eq!((health.take_error(|_| true), health), (Some(Errno::TIMEDOUT), Health::Sound));

    let mut health = health.with_error(Errno::PIPE).after_reset();
    assert_eq!(health.take_error(|error| error != Errno::PIPE), None);
    assert_eq!([(); 2].map(|()| health.take_error(|_| true)), [Some(Errno::PIPE), None]);
    assert!(health.is_reset() && health.with_error(Errno::CONNRESET).is_reset());
}
