//! No event leads an end back to an earlier phase.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tollfree_socket::phase::{Event, Phase};

const EVENTS: &[Event] = &[Event::Met, Event::Stop, Event::Drained, Event::Relay];

/// How far along a phase is. The last two are alternatives.
fn rank(phase: Phase) -> u8 {
    match phase {
        Phase::Counting => 0,
        Phase::Linked => 1,
        Phase::Kernel | Phase::Relayed => 2,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_change_leads_forward(events in prop::collection::vec(select(EVENTS), 1..12)) {
        let mut phase = Phase::default();
        for event in events {
            let next = phase.after(event);
            prop_assert!(next == phase || rank(next) > rank(phase), "{event:?} leads from {phase:?} to {next:?}");
            phase = next;
        }
    }
}

#[test]
fn a_linked_end_stays_linked_until_its_bytes_are_accounted_for() {
    let linked = Phase::default().after(Event::Met);
    let next: Vec<_> = EVENTS.iter().map(|&event| linked.after(event)).collect();
    assert_eq!(next, [Phase::Linked, Phase::Linked, Phase::Kernel, Phase::Relayed]);
}

#[test]
fn an_end_that_has_stopped_is_never_linked() {
    assert_eq!(Phase::default().after(Event::Stop).after(Event::Met), Phase::Kernel);
}
