//! The threads of one schedule: those of each program, the network's, and the one that disturbs them.

use std::rc::Rc;

use corosensei::stack::DefaultStack;
use tollfree_observe::Reason;
use tollfree_socket::order::Claim;
use tollfree_socket::{Guard, POLL_INTERVAL};
use tollfree_sys::Kernel;
use tollfree_sys::clock::{MICRO, MILLI, NEVER, Nanos, SECOND};
use tollfree_sys::events::{IN, OUT, RDHUP};

use crate::coverage::Seen;
use crate::holders::Inheritance;
use crate::process::{Process, SOCKET};
use crate::schedule::{Call, Disturbance, LONGEST};
use crate::scheduler::{Life, Task};
use crate::thread::{Activity, Status, Thread};
use crate::world::World;

/// How long the other holders of an end outlive one that the schedule may need in order to finish.
const ORPHANS_LIFE: Nanos = 5 * SECOND;

/// Runs a world's schedule to its end. It panics if the oracle objects.
pub fn run(world: &Rc<World>, stacks: &mut Vec<DefaultStack>) {
    [0, 1].into_iter().for_each(|end| start(&Process::new(world, end, end), Inheritance::Nothing));
    let (network, disturbed) = (world.clone(), world.clone());
    world.scheduler.spawn(Task { name: "network", life: None, body: Box::new(move || carry_packets(&network)) });
    world.scheduler.spawn(Task { name: "outside", life: None, body: Box::new(move || disturb(&disturbed)) });
    if let Some(plan) = world.schedule.gateways.clone() {
        let spawn = |name, body: Box<dyn FnOnce(&World)>| {
            let own = world.clone();
            world.scheduler.spawn(Task { name, life: None, body: Box::new(move || body(&own)) });
        };
        (0..2).for_each(|end| spawn("gateway", Box::new(move |world| world.gateways.run(world, end))));
        spawn("outages", Box::new(move |world| world.gateways.disturb(world, &plan)));
    }
    let on_resume = |life: &Life| world.processes.borrow()[life.id].make_resident();
    world.scheduler.run(stacks, on_resume, || world.processes.borrow().iter().for_each(|it| check_sleepers(it)));
    world.coverage.add(Seen::SwitchPoints, world.scheduler.steps());
    for end in 0..2 {
        world.oracle.borrow().check_end(end, world.sockets.borrow().all[end].has_sent_to_closed);
    }
}

/// Starts a process's main thread, which starts the others, and closes the socket once they have ended.
pub fn start(process: &Rc<Process>, inheritance: Inheritance) {
    process.record(|history| history.has_outsiders |= process.id >= 2 && !matches!(inheritance, Inheritance::Memory));
    process.record(|history| {
        history.has_new_remote_holder |= process.id >= 2 && process.world.schedule.gateways.is_some()
    });
    let (own, count) = (process.clone(), process.statuses.len() - 1);
    let spawn = |process: &Process, name, body| {
        process.world.scheduler.spawn(Task { name, life: Some(process.life.clone()), body });
    };
    let main = move || {
        own.inherit(inheritance);
        for (index, name) in ["writer", "reader", "reader 2"].into_iter().enumerate().take(count) {
            let thread = Thread::new(own.clone(), index);
            spawn(&own, name, Box::new(move || thread.make_all(&thread.process.program().threads[index], index == 0)));
        }
        Thread::new(own.clone(), count).make_all(&own.program().main, false);
        own.world.scheduler.wait(NEVER, || own.statuses.iter().all(|status| status.has_ended.get()));
        if !own.is_leaving.get() {
            own.close();
        }
    };
    spawn(process, "main", Box::new(main) as Box<dyn FnOnce()>);
}

impl Thread {
    fn make_all(&self, calls: &[Call], is_writer: bool) {
        let (mut buffer, process) = (Vec::new(), &self.process);
        for &call in calls.iter().take_while(|_| !self.status().must_end.get() && !process.is_leaving.get()) {
            self.make(call, is_writer, &mut buffer);
        }
        self.status().has_ended.set(true);
    }

    fn make(&self, call: Call, is_writer: bool, buffer: &mut Vec<u8>) {
        let (process, world, end) = (&self.process, &self.process.world, self.process.end);
        world.scheduler.trace(format_args!("{call:?}"));
        if !matches!(
            call,
            Call::Pause(_)
                | Call::PauseUntil(_)
                | Call::AwaitReader
                | Call::AwaitThreads
                | Call::ReadToEnd
                | Call::Share { .. }
                | Call::HandOver { .. }
        ) {
            self.status().activity.set(Activity::InCall);
        }
        match call {
            Call::Write { size, flags } => self.write(size, flags, false),
            Call::KernelWrite { size } => self.write(size, 0, true),
            Call::Read { size, flags } => {
                buffer.clear();
                buffer.resize(size, 0);
                self.read(buffer, flags);
            }
            Call::ReadToEnd => self.read_to_end(buffer),
            Call::Poll => self.poll(is_writer),
            Call::Unread => {
                let (start, mut locked) = (world.moment(end), process.lock_for_call());
                let count = locked.connection().unread(process.queued(SOCKET));
                world.oracle.borrow().check_unread(end, [start, world.moment(end)], count);
            }
            Call::Pause(length) => world.scheduler.pause(length),
            Call::PauseUntil(time) => world.scheduler.pause_until(time),
            Call::AwaitReader => {
                let has_read = || world.oracle.borrow().ends[end ^ 1].read == world.oracle.borrow().ends[end].written;
                world.scheduler.wait(world.scheduler.now() + 2 * MILLI, has_read);
            }
            Call::AwaitThreads => {
                let have_ended = || process.statuses.iter().rev().skip(1).all(|status| status.has_ended.get());
                world.scheduler.wait(world.scheduler.now() + 30 * MILLI, have_ended);
            }
            Call::Shutdown(how) => {
                process.record(|history| history.shuts_reading |= how != libc::SHUT_WR);
                process.record(|history| history.shuts_writing |= how != libc::SHUT_RD);
                if process.is_launched.get() {
                    process.lock_for_call().connection().before_shutdown(how);
                }
                process.shutdown(SOCKET, how).unwrap();
                process.record(|history| history.has_shut_writing |= how != libc::SHUT_RD);
            }
            Call::SendBuffer(size) => {
                process.record(|history| history.has_resized = true);
                let resends = world.coverage.get(Seen::Resends);
                process.lock_for_call().connection().before_send_buffer(size);
                world.coverage.note(Seen::ResendsForBuffers, world.coverage.get(Seen::Resends) > resends);
                world.sockets.borrow_mut().all[end].send_buffer = size;
                process.lock_for_call().connection().refresh_limit();
            }
            Call::CloseCopy => process.close_copy(),
            Call::Share { way, script } => process.share(way, script),
            Call::Demote | Call::HangUp | Call::HandOver { .. } if !process.is_launched.get() => {}
            Call::Demote => process.lock_for_call().connection().demote(Reason::Feature),
            Call::HangUp => {
                process.record(|history| history.has_hung_up = true);
                process.lock().connection().drop_doorbell();
            }
            Call::HandOver { gives_up } => {
                if !process.hand_over() && gives_up {
                    process.record(|history| history.may_abort = true);
                    process.lock_for_call().connection().give_up();
                }
            }
        }
        self.status().activity.set(Activity::BetweenCalls);
    }

    fn read_to_end(&self, buffer: &mut Vec<u8>) {
        let (scheduler, mut pause) = (&self.process.world.scheduler, MICRO);
        buffer.resize(scheduler.random.pick(&[3000, 70_000, LONGEST]).min(8 * self.process.world.schedule.capacity), 0);
        loop {
            self.status().activity.set(Activity::InCall);
            let result = self.read(buffer, 0);
            self.status().activity.set(Activity::BetweenCalls);
            match result {
                Some(Ok(0)) => return,
                Some(Ok(_)) => pause = MICRO,
                _ => {
                    // A program that does not block waits in `poll`, which lets the peer use the ring.
                    self.process.lock_for_call().connection().note_wait();
                    pause = (4 * pause).min(SECOND);
                    scheduler.pause(pause);
                }
            }
        }
    }

    fn poll(&self, is_writer: bool) {
        const INTEREST: u32 = IN | OUT | RDHUP;
        let (process, world) = (&self.process, &self.process.world);
        let (start, mut locked) = (world.moment(process.end), process.lock_for_call());
        let mut connection = locked.connection();
        connection.note_wait();
        let events = match connection.has_rings() {
            true => connection.poll(INTEREST, world.scheduler.random.one_in(2)),
            false => process.poll([(SOCKET, INTEREST)], 0)[0],
        };
        world.scheduler.trace(format_args!("poll: {events:#x}"));
        let span = [start, world.moment(process.end)];
        world.oracle.borrow_mut().check_poll(process.end, span, events, is_writer);
    }
}

/// When every thread waits: fails if a read sleeps, with no timer about to end that, although bytes are there for it. What
/// has become of the end's other holders is no excuse.
fn check_sleepers(process: &Process) {
    let (world, statuses) = (&process.world, &process.statuses);
    let (now, is_running) = (world.moment(process.end), |status: &Status| status.activity.get() == Activity::InCall);
    let is_held_up = process.life.is_killed.get() || process.life.held_until() > now.time;
    if is_held_up || process.is_locked() || statuses.iter().any(is_running) {
        return;
    }
    let sleeps_on = |status: &Status| {
        let is_long = matches!(status.activity.get(), Activity::Asleep(until) if until > now.time + POLL_INTERVAL);
        status.wants_bytes.get() && is_long && !status.is_rechecking.get()
    };
    let owed = world.oracle.borrow().owed([now; 2]);
    assert!(
        owed == 0 || !statuses.iter().any(sleeps_on),
        "a wake-up is lost: {} sleeps, and {owed} bytes wait",
        process.id
    );
}

fn carry_packets(world: &World) {
    let (scheduler, sockets) = (&world.scheduler, &world.sockets);
    let is_over = || world.is_closed();
    while world.schedule.latency > 0 && !is_over() {
        scheduler.wait(NEVER, || is_over() || sockets.borrow().all.iter().any(|socket| socket.in_flight > 0));
        scheduler.pause(scheduler.random.up_to(world.schedule.latency));
        for end in [0, 1] {
            sockets.borrow_mut().deliver(end, scheduler.random.pick(&[0, 1000, 64 << 10, usize::MAX]));
        }
    }
}

fn disturb(world: &World) {
    let (scheduler, random) = (&world.scheduler, &world.scheduler.random);
    let is_timed =
        matches!(world.schedule.disturbances[..], [(_, Disturbance::WaitUntil(_) | Disturbance::WaitForStep(_)), ..]);
    let mut is_due = false;
    for &(script, disturbance) in &world.schedule.disturbances {
        // Counting steps finds threads within their calls, and the time limit finds them asleep.
        let due = scheduler.steps() + random.below(1200) as u64;
        let limit = if is_timed || is_due { 0 } else { random.pick(&[MILLI, 20 * MILLI, 2 * SECOND]) };
        scheduler.wait(scheduler.now() + limit, || scheduler.steps() >= due);
        let find = || world.processes.borrow().iter().find(|process| process.script == script).cloned();
        is_due = matches!(disturbance, Disturbance::WaitForStep(_));
        if is_due {
            scheduler.wait(scheduler.now() + 100 * MILLI, || find().is_some());
        }
        let Some(process) = find().filter(|process| world.has_open(process.id, process.end)) else { continue };
        let (life, statuses) = (&process.life, &process.statuses);
        scheduler.trace(format_args!("{disturbance:?} for {}", process.id));
        life.steps_left.set(None);
        match disturbance {
            Disturbance::Signal { thread, handler, when_asleep } => {
                let is_asleep = || matches!(statuses[thread].activity.get(), Activity::Asleep(_));
                scheduler.wait(scheduler.now() + 10 * MILLI, || !when_asleep || is_asleep());
                statuses[thread].pending.set(Some(handler));
            }
            Disturbance::WaitUntil(time) => scheduler.pause_until(time),
            Disturbance::WaitForStep(step) => {
                life.steps_left.set(Some(step + 1));
                let is_reached = scheduler.wait(scheduler.now() + 100 * MILLI, || life.steps_left.get() == Some(0));
                world.coverage.note(Seen::ChosenSteps, is_reached);
                life.steps_left.set(None);
            }
            Disturbance::WaitForRepeats => {
                let is_repeated = || world.claims(process.end).iter().any(|claim| matches!(claim, Claim::Repeated(_)));
                scheduler.wait(scheduler.now() + 100 * MILLI, is_repeated);
            }
            Disturbance::FlipOffSwitch => process.is_off.update(|is_off| !is_off),
            Disturbance::Stop(length) => {
                life.stopped_until.update(|until| until.max(scheduler.now() + length));
                process.record(|history| history.stopped_until = history.stopped_until.max(life.stopped_until.get()));
                world.coverage.note(Seen::Stops, true);
                world.coverage.note(Seen::StopsAmongHolders, world.holders(process.end).len() > 1);
            }
            Disturbance::Kill => process.kill(),
        }
    }
    let is_over = || world.is_closed();
    let orphaned = || (0..2).find(|&end| world.is_orphaned[end].get() && !world.sockets.borrow().all[end].is_closed);
    while world.schedule.programs.len() > 2 && !is_over() {
        scheduler.wait(NEVER, || is_over() || orphaned().is_some());
        if !scheduler.wait(scheduler.now() + ORPHANS_LIFE, || orphaned().is_none()) {
            let holders = orphaned().map(|end| world.holders(end)).unwrap_or_default();
            holders.iter().filter(|holder| world.has_open(holder.id, holder.end)).for_each(|holder| holder.kill());
        }
    }
}
