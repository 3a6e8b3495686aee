//! `tollfree launch`: starts a job's nodes over ssh, numbers them, and gathers their output.

#![allow(unsafe_code)] // `pre_exec`.

mod hosts;
mod job;
mod logins;
mod options;
mod output;
mod script;

use std::collections::HashMap;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;

pub use options::Options;

use crate::failure::{self, Failure};
use hosts::Host;
use job::Job;
use logins::Logins;
use output::Sinks;
use script::InputGuard;

/// What the threads that watch a node report.
enum Event {
    /// The node's shell has started, or never will.
    LoginOver,
    Ended(u8),
}

/// Returns the status of the first node that failed, once all have ended.
pub fn launch(options: &Options) -> Result<ExitCode, Failure> {
    let hosts = options.hosts().map_err(Failure::own)?;
    let job = Job::new(options, &hosts).map_err(Failure::own)?;
    crate::descriptors::raise_limit();
    let sinks = Sinks::open(options.output.as_deref(), hosts.len()).map_err(Failure::own)?;
    let mut sinks: Vec<_> = sinks.into_iter().map(Some).collect();
    thread::scope(|scope| {
        // Dropping these ends the nodes, as does this process's death.
        let mut inputs = HashMap::new();
        let (mut carriers, (report, reports)) = (Vec::new(), mpsc::channel());
        let (mut logins, mut due) = Logins::plan(&hosts);
        let (mut events_to_come, mut first) = (0, None);
        loop {
            for id in due.drain(..) {
                let cannot_start = |error| Failure::own(format!("cannot start node {id} on {}: {error}", hosts[id]));
                let mut ssh = connect(&options.ssh, &hosts[id]).map_err(cannot_start)?;
                inputs.insert(id, InputGuard::feed(&mut ssh, job.script(id)).map_err(cannot_start)?);
                let (login, end) = (report.clone(), report.clone());
                let on_login = move || drop(login.send((id, Event::LoginOver)));
                let sinks = sinks[id].take().expect("each node starts once");
                carriers.extend(sinks.gather(scope, &mut ssh, on_login).map_err(cannot_start)?);
                let watch = move || end.send((id, Event::Ended(ssh.wait().map_or(failure::OWN, code))));
                thread::Builder::new().spawn_scoped(scope, watch).map_err(cannot_start)?;
                events_to_come += 2;
            }
            if events_to_come == 0 {
                break;
            }
            events_to_come -= 1;
            match reports.recv().expect("this thread has a sender") {
                (id, Event::LoginOver) => due.extend(logins.next_after(id)),
                (id, Event::Ended(status)) => {
                    inputs.remove(&id);
                    if status != 0 && (first.is_none() || options.keep_going) {
                        let culprit = if status == 255 { ", which ssh gives for its own failures" } else { "" };
                        failure::warn(format!("node {id} on {} ended with status {status}{culprit}", hosts[id]));
                        first.get_or_insert(status);
                        if !options.keep_going {
                            inputs.clear();
                            logins.cancel();
                        }
                    }
                }
            }
        }
        let is_whole = carriers.into_iter().all(|carrier| carrier.join().unwrap_or(false));
        Ok(first.unwrap_or(if is_whole { 0 } else { failure::OWN }).into())
    })
}

/// Starts a shell on `host`. The login shell there sees no text of the user's, so it may be of any kind.
fn connect(ssh: &str, host: &Host) -> std::io::Result<Child> {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("exec {ssh} \"$@\""), "tollfree", &host.to_string(), "sh"]);
    // A node ends its whole process group. And after Ctrl-C, ssh stays to tell the node that its input has ended.
    // With no terminal, it cannot be stopped at a prompt either.
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
}

/// The status as a shell gives it.
fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(failure::OWN, |code| code as u8)
}
