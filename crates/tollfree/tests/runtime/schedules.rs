//! The built-in schedules, what a policy is told, and policies that misbehave.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Write};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tollfree::sync::Flag;
use tollfree::{Group, Policy, Schedule, Setting, scope, sleep, yield_now};

use crate::support::*;

everywhere!(calls_and_timers_work_under_every_schedule, a_policy_is_woken_while_the_client_sleeps);

fn under<T: Send>(schedule: Schedule, main: impl Fn() -> T + Sync) -> T {
    On::Uring.run_group(Group::new().schedule(schedule), |_| main()).remove(0)
}

/// The order of the turns of fibers `a`, `b`, and so on, which inherit these settings and each have two.
fn order(settings: &[Setting]) -> String {
    let order = &RefCell::new(String::new());
    let spawn_all = scope(|scope| {
        settings.iter().zip('a'..).try_for_each(|(setting, name)| {
            setting.apply()?;
            scope.spawn(move || {
                order.borrow_mut().push(name);
                yield_now();
                order.borrow_mut().push(name);
                Ok(())
            })
        })
    });
    spawn_all.map(|()| order.take()).unwrap()
}

#[test]
fn the_highest_priority_runs_first_and_equals_take_turns() {
    let levels = [0, i32::MIN, 7, i32::MAX, 7].map(Setting::Priority);
    assert_eq!(under(Schedule::priority(), || order(&levels)), "ddceceaabb");
    for other in [Schedule::round_robin(), Schedule::earliest_deadline(), Schedule::shares([1])] {
        assert_eq!(under(other, || order(&levels)), "abcdeabcde");
    }
    Setting::Priority(1).apply().unwrap();
}

#[test]
fn the_earliest_deadline_runs_first_and_none_last() {
    let now = Instant::now();
    let deadlines = [None, Some(now + FOR_EVER), Some(now), None, Some(now + SHORT_WAIT)].map(Setting::Deadline);
    assert_eq!(under(Schedule::earliest_deadline(), || order(&deadlines)), "cceebbadad");
}

#[test]
fn an_urgent_sleeper_runs_straight_after_the_turn_in_which_it_falls_due() {
    under(Schedule::earliest_deadline(), || {
        let (due, done, late_turns) = (Cell::new(None), Cell::new(false), Cell::new(0));
        let busy = || {
            while !done.get() {
                late_turns.set(late_turns.get() + usize::from(due.get().is_some_and(|due| Instant::now() > due)));
                yield_now();
            }
            Ok(())
        };
        let run = scope(|scope| {
            (0..200).try_for_each(|_| scope.spawn(busy))?;
            for _ in 0..10 {
                let at = Instant::now() + SHORT_WAIT / 10;
                Setting::Deadline(Some(at)).apply()?;
                due.set(Some(at));
                tollfree::with_deadline(at, || sleep(FOR_EVER)).unwrap_err();
                // The second is for a turn that the longest waiter may be owed.
                assert!(late_turns.take() <= 2);
            }
            done.set(true);
            Ok(())
        });
        run.unwrap();
    });
}

#[test]
fn a_heavy_share_outruns_a_light_one_with_more_fibers() {
    let turns = under(Schedule::shares([1, u32::MAX]), || {
        let turns = [Cell::new(0), Cell::new(0)];
        let count = |set: usize| {
            while turns[1].get() < 500 {
                turns[set].set(turns[set].get() + 1);
                yield_now();
            }
            Ok(())
        };
        let run = scope(|scope| {
            (0..20).try_for_each(|_| scope.spawn(|| count(0)))?;
            Setting::Share(1).apply()?;
            scope.spawn(|| count(1))
        });
        run.map(|()| turns.map(Cell::into_inner)).unwrap()
    });
    assert!(turns[0] <= 2 && turns[1] == 500, "{turns:?}");
}

#[test]
fn wrong_shares_are_refused_and_named() {
    for (weights, cause) in [(vec![], "not 0"), (vec![1; 257], "not 257"), (vec![4, 0], "share 1 is zero")] {
        let error = try_run(Group::new().clients(2).schedule(Schedule::shares(weights)), |_| ()).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
    let refusal = under(Schedule::shares([4, 1]), || Setting::Share(2).apply()).unwrap_err();
    assert_eq!(refusal.to_string(), "there is no share 2: the last is 1");
}

#[test]
fn a_seed_repeats_its_order_and_seeds_find_every_order() {
    let with_seed = |seed, fibers| under(Schedule::random(seed), || order(&vec![Setting::Custom(0); fibers]));
    assert_eq!(with_seed(1, 26), with_seed(1, 26));
    assert_ne!(with_seed(1, 26), with_seed(2, 26));
    let orders: BTreeSet<_> = (0..40).map(|seed| with_seed(seed, 2)).collect();
    assert_eq!(Vec::from_iter(orders), ["aabb", "abab", "abba", "baab", "baba", "bbaa"]);
}

fn calls_and_timers_work_under_every_schedule(on: On) {
    for schedule in [Schedule::priority(), Schedule::earliest_deadline(), Schedule::shares([2, 1]), Schedule::random(3)]
    {
        on.run_group(Group::new().schedule(schedule), |_| {
            let ((mut near, far), done) = (tcp_pair(), Cell::new(false));
            let run = scope(|scope| {
                scope.spawn(|| (0..20).try_for_each(|_| (&far).write_all(&[read_byte(&far)? + 1])))?;
                scope.spawn(|| sleep(SHORT_WAIT / 10))?;
                scope.spawn(|| {
                    for byte in 0..20 {
                        near.write_all(&[byte])?;
                        assert_eq!(read_byte(&near)?, byte + 1);
                    }
                    done.set(true);
                    Ok(())
                })?;
                // Even the most urgent fiber cannot keep the others out for good by polling.
                Setting::Priority(9).apply().and(Setting::Deadline(Some(Instant::now())).apply())?;
                while !done.get() {
                    yield_now();
                }
                Ok(())
            });
            run.unwrap();
        });
    }
}

/// Writes down what it is told, and leaves every choice to the client.
struct Diary(Arc<Mutex<Vec<String>>>);

impl Policy for Diary {
    fn spawned(&mut self, fiber: usize, parent: Option<usize>) {
        self.0.lock().unwrap().push(format!("{fiber} from {parent:?}"));
    }

    fn ready(&mut self, fiber: usize) {
        self.0.lock().unwrap().push(format!("{fiber} ready"));
    }

    fn stopped(&mut self, fiber: usize, ran: Duration, ended: bool) {
        assert!(!ended || fiber == 0 || ran >= SHORT_WAIT);
        self.0.lock().unwrap().push(format!("{fiber} {}", if ended { "ended" } else { "stopped" }));
    }

    fn set(&mut self, fiber: usize, setting: Setting) -> io::Result<()> {
        self.0.lock().unwrap().push(format!("{fiber} {setting:?}"));
        // It runs as no fiber, even when one has called it.
        yield_now();
        tollfree::spawn(|| ()).map(drop)
    }
}

#[test]
fn a_policy_is_told_each_step_of_a_fibers_life() {
    let diary = Arc::new(Mutex::new(Vec::new()));
    let theirs = diary.clone();
    under(Schedule::custom(move |_| Diary(theirs.clone())), || {
        let child = || spawn(|| std::thread::sleep(SHORT_WAIT));
        let first = child();
        assert!(Setting::Custom(-3).apply().unwrap_err().to_string().contains("only a fiber"));
        first.join().unwrap();
        child();
        yield_now();
    });
    assert_eq!(
        diary.lock().unwrap().join(", "),
        "0 from None, 0 ready, 1 from Some(0), 1 ready, 0 Custom(-3), 0 stopped, 0 ready, 1 ended, \
         1 from Some(0), 1 ready, 0 stopped, 0 ready, 1 ended, 0 ended"
    );
}

/// Sets a flag when a fiber spawns another, and checks that no fiber is ready again before its turn has stopped.
struct Greeter(Arc<Flag>, BTreeSet<usize>);

impl Policy for Greeter {
    fn spawned(&mut self, _: usize, parent: Option<usize>) {
        parent.inspect(|_| self.0.set(()).unwrap());
    }

    fn ready(&mut self, fiber: usize) {
        assert!(self.1.insert(fiber));
    }

    fn stopped(&mut self, fiber: usize, _: Duration, _: bool) {
        assert!(self.1.remove(&fiber));
    }
}

#[test]
fn a_fiber_that_the_policy_wakes_has_stopped_before_it_is_ready() {
    let flag = Arc::new(Flag::new());
    let theirs = flag.clone();
    under(Schedule::custom(move |_| Greeter(theirs.clone(), BTreeSet::new())), || {
        spawn(|| ());
        flag.wait().unwrap();
    });
}

/// Sets a flag after it has been woken three times.
struct Alarm(Instant, usize, Arc<Flag>);

impl Policy for Alarm {
    fn wake_at(&mut self) -> Option<Instant> {
        (self.1 < 3).then_some(self.0)
    }

    fn woken(&mut self, now: Instant) {
        assert!(now >= self.0);
        (self.0, self.1) = (now + SHORT_WAIT / 2, self.1 + 1);
        if self.1 == 3 {
            self.2.set(()).unwrap();
        }
    }
}

fn a_policy_is_woken_while_the_client_sleeps(on: On) {
    let flag = Arc::new(Flag::new());
    let theirs = flag.clone();
    let schedule = Schedule::custom(move |_| Alarm(Instant::now() + SHORT_WAIT, 0, theirs.clone()));
    on.run_group(Group::new().schedule(schedule), |_| within(FOR_EVER, || *flag.wait().unwrap()));
}

/// Sends each batch at three calls, and keeps the most that it was asked about.
struct Threes(Arc<AtomicUsize>);

impl Policy for Threes {
    fn sends_batch(&mut self, calls: usize) -> bool {
        self.0.fetch_max(calls, SeqCst);
        calls == 3
    }
}

#[test]
fn a_policy_says_when_the_batch_goes() {
    if !needs_io_uring() {
        return;
    }
    let most = Arc::new(AtomicUsize::new(0));
    let theirs = most.clone();
    let group = Group::new().schedule(Schedule::custom(move |_| Threes(theirs.clone())));
    let counters = group.counters();
    On::Uring
        .run_group(group, |_| join_all(spawn_many(30, |_| || (0..100).try_for_each(|_| tollfree_runtime::io::nop()))));
    assert!(most.load(SeqCst) == 3 && counters.crossings() >= 1000, "{counters:?}");
}

#[test]
fn an_urgent_fibers_calls_do_not_wait_for_the_rest() {
    if !needs_io_uring() {
        return;
    }
    under(Schedule::priority(), || {
        let others = spawn_many(50, |_| || ());
        Setting::Priority(1).apply().unwrap();
        (0..20).try_for_each(|_| tollfree_runtime::io::nop()).unwrap();
        assert!(others.iter().all(|other| !other.is_finished()));
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Faulty {
    Picks(usize),
    /// Picks the fiber that became ready last, and forgets the rest.
    Forgets(usize),
    AlwaysWakes(Instant),
    PanicsAfter(usize),
}

impl Faulty {
    fn step(&mut self) {
        if let Self::PanicsAfter(steps) = self {
            *steps = steps.checked_sub(1).unwrap_or_else(|| panic::resume_unwind(Box::new("the policy's")));
        }
    }
}

impl Policy for Faulty {
    fn ready(&mut self, fiber: usize) {
        self.step();
        if let Self::Forgets(last) = self {
            *last = fiber;
        }
    }

    fn pick(&mut self) -> Option<usize> {
        self.step();
        if let Self::Picks(fiber) | Self::Forgets(fiber) = *self { Some(fiber) } else { None }
    }

    fn set(&mut self, _: usize, _: Setting) -> io::Result<()> {
        self.step();
        Ok(())
    }

    fn wake_at(&mut self) -> Option<Instant> {
        self.step();
        if let Self::AlwaysWakes(at) = *self { Some(at) } else { None }
    }
}

#[test]
fn a_faulty_policy_cannot_lose_a_fiber() {
    let picks = [0, 1, 63, 64, 1 << 32, usize::MAX].map(Faulty::Picks);
    let others = [Faulty::Forgets(0), Faulty::AlwaysWakes(Instant::now())];
    for fault in picks.into_iter().chain(others).chain((0..20).map(Faulty::PanicsAfter)) {
        let arrived = AtomicUsize::new(0);
        let meet = || {
            sleep(Duration::from_micros(10))?;
            arrived.fetch_add(1, SeqCst);
            while arrived.load(SeqCst) < 5 {
                yield_now();
            }
            Ok(())
        };
        let main = || scope(|scope| (0..5).try_for_each(|_| Setting::Custom(0).apply().and(scope.spawn(meet))));
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| under(Schedule::custom(move |_| fault), main).unwrap()));
        let panic = outcome.err().map(|panic| *panic.downcast::<&str>().unwrap());
        assert_eq!(panic, matches!(fault, Faulty::PanicsAfter(_)).then_some("the policy's"));
        assert_eq!(arrived.into_inner(), 5, "{fault:?}");
    }
}

#[test]
fn a_policy_that_cannot_be_made_stops_the_group_from_starting() {
    let make = |client| if client == 1 { panic::resume_unwind(Box::new(client)) } else { Faulty::Picks(0) };
    let group = Group::new().clients(3).schedule(Schedule::custom(make));
    let ran = AtomicUsize::new(0);
    let panic = panic::catch_unwind(AssertUnwindSafe(|| try_run(group, |_| ran.fetch_add(1, SeqCst)))).unwrap_err();
    assert_eq!((panic.downcast_ref(), ran.into_inner()), (Some(&1_usize), 0));
}

#[test]
fn the_runtimes_helpers_are_hidden_and_neither_starve_nor_are_starved() {
    under(Schedule::priority(), || {
        let (polls, done) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(false)));
        let (their_polls, their_done) = (polls.clone(), done.clone());
        Setting::Priority(5).apply().unwrap();
        let poll = move || {
            while !their_done.get() {
                their_polls.set(their_polls.get() + 1);
                yield_now();
            }
        };
        tollfree_fiber::spawn_helper(poll).unwrap();
        for level in [9, -9] {
            Setting::Priority(level).apply().unwrap();
            (0..100).for_each(|_| yield_now());
            assert!((50..=201).contains(&polls.take()));
        }
        done.set(true);
    });
}
