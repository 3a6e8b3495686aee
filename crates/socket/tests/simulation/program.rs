//! The threads of one schedule: those of each program, the network's, and the one that disturbs them.

use std::cell::Cell;
use std::rc::Rc;

use corosensei::stack::DefaultStack;
use tollfree_observe::Reason;
use tollfree_socket::{Guard, POLL_INTERVAL, RECHECK_INTERVAL, RESEND_TIMEOUT};
use tollfree_sys::Kernel;
use tollfree_sys::clock::{MICRO, MILLI, NEVER, SECOND};
use tollfree_sys::events::{IN, OUT, RDHUP};

use crate::coverage::Seen;
use crate::kernel::DOORBELLS;
use crate::oracle::History;
use crate::process::{Process, SOCKET};
use crate::schedule::{Call, Disturbance, LONGEST};
use crate::scheduler::Task;
use crate::thread::{Activity, Status, Thread};
use crate::world::World;

/// A process, and the status of each of its threads. The main thread's is the last.
type End = (Rc<Process>, Rc<[Status]>);

/// Runs a world's schedule to its end. It panics if the oracle objects.
pub fn run(world: &Rc<World>, stacks: &mut Vec<DefaultStack>) {
    let ends = [0, 1].map(|end| -> End {
        let statuses = (0..=world.schedule.programs[end].threads.len()).map(|_| Status::default()).collect();
        (Rc::new(Process::new(world.clone(), end)), statuses)
    });
    let (network, disturbed) = (world.clone(), ends.clone());
    let mut tasks = vec![
        Task { name: "network", end: None, body: Box::new(move || carry_packets(&network)) },
        Task { name: "outside", end: None, body: Box::new(move || disturb(&disturbed)) },
    ];
    tasks.extend(ends.iter().flat_map(threads));
    world.scheduler.run(tasks, stacks, || ends.iter().for_each(check_sleepers));
    world.coverage.add(Seen::SwitchPoints, world.scheduler.steps());
    for end in (0..2).filter(|&end| !world.scheduler.is_killed[end].get()) {
        world.oracle.borrow().check_end(end, world.sockets.borrow().all[end].has_sent_to_closed);
    }
}

fn threads((process, statuses): &End) -> impl Iterator<Item = Task> {
    let (count, finished) = (statuses.len() - 1, Rc::new(Cell::new(0)));
    (0..=count).map(move |index| {
        let (thread, finished) = (Thread::new(process.clone(), statuses.clone(), index), finished.clone());
        let body = move || {
            let (process, program) = (&thread.process, thread.process.program());
            let mut buffer = Vec::new();
            for &call in program.threads.get(index).unwrap_or(&program.main) {
                thread.make(call, index == 0, &mut buffer);
            }
            finished.update(|count| count + 1);
            if index == count {
                process.world.scheduler.wait(NEVER, || finished.get() > count);
                process.world.scheduler.trace(format_args!("closes"));
                thread.record(|history| history.is_leaving = true);
                process.close();
            }
        };
        let name = if index == count { "main" } else { ["writer", "reader", "reader 2"][index] };
        Task { name, end: Some(process.end), body: Box::new(body) }
    })
}

impl Thread {
    fn record(&self, change: impl FnOnce(&mut History)) {
        change(&mut self.process.world.oracle.borrow_mut().ends[self.process.end]);
    }

    fn make(&self, call: Call, is_writer: bool, buffer: &mut Vec<u8>) {
        let (process, world, end) = (&self.process, &self.process.world, self.process.end);
        world.scheduler.trace(format_args!("{call:?}"));
        if !matches!(call, Call::Pause(_) | Call::PauseUntil(_) | Call::AwaitReader | Call::ReadToEnd) {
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
                let (start, mut locked) = (world.moment(end), process.lock());
                let count = locked.connection().unread(process.queued(SOCKET));
                world.oracle.borrow().check_unread(end, [start, world.moment(end)], count);
            }
            Call::Pause(length) => world.scheduler.pause(length),
            Call::PauseUntil(time) => world.scheduler.pause_until(time),
            Call::AwaitReader => {
                let has_read = || world.oracle.borrow().ends[end ^ 1].read == world.oracle.borrow().ends[end].written;
                world.scheduler.wait(world.scheduler.now() + 2 * MILLI, has_read);
            }
            Call::Shutdown(how) => {
                self.record(|history| history.shuts_reading |= how != libc::SHUT_WR);
                self.record(|history| history.shuts_writing |= how != libc::SHUT_RD);
                process.lock().connection().before_shutdown(how);
                process.shutdown(SOCKET, how).unwrap();
                self.record(|history| history.has_shut_writing |= how != libc::SHUT_RD);
            }
            Call::Demote => process.lock().connection().demote(Reason::Feature),
            Call::HangUp => {
                self.record(|history| history.has_hung_up = true);
                process.lock().connection().hang_up(Reason::Descriptors);
            }
            Call::HandOver { gives_up } => self.hand_over(gives_up),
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
                    self.process.lock().connection().note_wait();
                    pause = (4 * pause).min(SECOND);
                    scheduler.pause(pause);
                }
            }
        }
    }

    fn poll(&self, is_writer: bool) {
        const INTEREST: u32 = IN | OUT | RDHUP;
        let (process, world) = (&self.process, &self.process.world);
        let (start, mut locked) = (world.moment(process.end), process.lock());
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

    fn hand_over(&self, gives_up: bool) {
        let (process, world) = (&self.process, &self.process.world);
        self.record(|history| (history.is_handing_over, history.has_handed_over) = (true, true));
        let had_rings = {
            let mut locked = process.lock();
            locked.connection().begin_handover(Reason::Escaped);
            locked.connection().has_rings()
        };
        let (deadline, mut locked) = (process.now() + RESEND_TIMEOUT, process.lock());
        let outcome = locked.connection().finish_handover(deadline);
        self.record(|history| history.is_handing_over = false);
        world.scheduler.trace(format_args!("hand-over: {outcome:?}"));
        world.coverage.note(Seen::HandOvers, had_rings && outcome.is_ok());
        assert!(outcome.is_err() || !locked.connection().has_rings(), "a hand-over left the rings in use");
        if outcome.is_err() && gives_up {
            self.record(|history| history.may_abort = true);
            locked.connection().give_up();
        }
    }
}

/// When every thread waits: fails if a read sleeps, with no timer about to end that, although bytes are there for it.
fn check_sleepers((process, statuses): &End) {
    let (world, end) = (&process.world, process.end);
    let (now, is_running) = (world.moment(end), |status: &Status| status.activity.get() == Activity::InCall);
    let is_held_up = world.scheduler.is_killed[end].get() || world.scheduler.stopped_until[end].get() > now.time;
    if is_held_up || process.is_locked() || statuses.iter().any(is_running) {
        return;
    }
    // Only on a slow network can the ring's bytes be there before the kernel's.
    let longest = if world.schedule.latency > 0 { RECHECK_INTERVAL } else { POLL_INTERVAL };
    let sleeps_on = |status: &Status| {
        status.wants_bytes.get()
            && matches!(status.activity.get(), Activity::Asleep(until) if until > now.time + longest)
    };
    let owed = world.oracle.borrow().owed([now; 2]);
    assert!(owed == 0 || !statuses.iter().any(sleeps_on), "a wake-up is lost: end {end} sleeps, and {owed} bytes wait");
}

fn carry_packets(world: &World) {
    let (scheduler, sockets) = (&world.scheduler, &world.sockets);
    let is_over = || sockets.borrow().all[..2].iter().all(|socket| socket.is_closed);
    while world.schedule.latency > 0 && !is_over() {
        scheduler.wait(NEVER, || is_over() || sockets.borrow().all.iter().any(|socket| socket.in_flight > 0));
        scheduler.pause(scheduler.random.up_to(world.schedule.latency));
        for end in [0, 1] {
            sockets.borrow_mut().deliver(end, scheduler.random.pick(&[0, 1000, 64 << 10, usize::MAX]));
        }
    }
}

fn disturb(ends: &[End; 2]) {
    let world = &ends[0].0.world;
    let (scheduler, random) = (&world.scheduler, &world.scheduler.random);
    let is_timed = matches!(world.schedule.disturbances[..], [(_, Disturbance::WaitUntil(_)), ..]);
    for &(end, disturbance) in &world.schedule.disturbances {
        // Counting steps finds threads within their calls, and the time limit finds them asleep.
        let (due, (process, statuses)) = (scheduler.steps() + random.below(1200) as u64, &ends[end]);
        let limit = if is_timed { 0 } else { random.pick(&[MILLI, 20 * MILLI, 2 * SECOND]) };
        scheduler.wait(scheduler.now() + limit, || scheduler.steps() >= due);
        if world.oracle.borrow().ends[end].closed_at.is_some() {
            continue;
        }
        scheduler.trace(format_args!("{disturbance:?} for {}", ['A', 'B'][end]));
        match disturbance {
            Disturbance::Signal { thread, handler, when_asleep } => {
                let is_asleep = || matches!(statuses[thread].activity.get(), Activity::Asleep(_));
                scheduler.wait(scheduler.now() + 10 * MILLI, || !when_asleep || is_asleep());
                statuses[thread].pending.set(Some(handler));
            }
            Disturbance::WaitUntil(time) => scheduler.pause_until(time),
            Disturbance::FlipOffSwitch => process.is_off.update(|is_off| !is_off),
            Disturbance::Stop(length) => {
                let mut oracle = world.oracle.borrow_mut();
                let [history, peer] = oracle.ends.get_disjoint_mut([end, end ^ 1]).unwrap();
                // A reader gives up on a writer that stops for seconds in the middle of resending.
                peer.may_abort |= peer.is_handing_over && length > SECOND;
                history.stopped_until = history.stopped_until.max(scheduler.now() + length);
                scheduler.stopped_until[end].set(history.stopped_until);
                world.coverage.note(Seen::Stops, true);
            }
            Disturbance::Kill => {
                world.oracle.borrow_mut().kill(end);
                world.coverage.note(Seen::Kills, world.ring(0).tail() > 0 || world.ring(1).tail() > 0);
                scheduler.is_killed[end].set(true);
                // The kernel closes a dead process's descriptors one by one.
                if random.one_in(2) {
                    world.sockets.borrow_mut().close(DOORBELLS[end]);
                    scheduler.switch();
                }
                world.close(end);
                scheduler.switch();
                world.sockets.borrow_mut().close(DOORBELLS[end]);
            }
        }
    }
}
