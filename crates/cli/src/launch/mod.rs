//! `tollfree launch`: starts a job's nodes over ssh, numbers them, and gathers their output.

#![allow(unsafe_code)] // `pre_exec`.

mod hosts;
mod job;
mod options;
mod output;
mod script;

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;

pub use options::Options;

use crate::failure::{self, Failure};
use hosts::Host;
use job::Job;
use output::Sinks;
use script::Lifeline;

/// Returns the status of the first node that failed, once all have ended.
pub fn launch(options: &Options) -> Result<ExitCode, Failure> {
    let hosts = options.hosts().map_err(Failure::own)?;
    let job = Job::new(options, &hosts).map_err(Failure::own)?;
    crate::descriptors::raise_limit();
    let sinks = Sinks::open(options.output.as_deref(), hosts.len()).map_err(Failure::own)?;
    thread::scope(|scope| {
        // Dropping these ends the nodes, as does this process's death.
        let (mut lifelines, mut carriers, (report, reports)) = (Vec::new(), Vec::new(), mpsc::channel());
        for (id, (host, sinks)) in hosts.iter().zip(sinks).enumerate() {
            let cannot_start = |error| Failure::own(format!("cannot start node {id} on {host}: {error}"));
            let (mut ssh, report) = (connect(&options.ssh, host).map_err(cannot_start)?, report.clone());
            lifelines.push(Lifeline::feed(&mut ssh, job.script(id)).map_err(cannot_start)?);
            carriers.extend(sinks.gather(scope, &mut ssh).map_err(cannot_start)?);
            let watch = move || report.send((id, ssh.wait().map_or(failure::OWN, code)));
            thread::Builder::new().spawn_scoped(scope, watch).map_err(cannot_start)?;
        }
        drop(report);
        let mut first = None;
        for (id, status) in reports {
            if let Some(lifeline) = lifelines.get_mut(id) {
                lifeline.cut();
            }
            if status != 0 && (first.is_none() || options.keep_going) {
                let culprit = if status == 255 { ", which ssh gives for its own failures" } else { "" };
                failure::warn(format!("node {id} on {} ended with status {status}{culprit}", hosts[id]));
                first.get_or_insert(status);
                lifelines.retain(|_| options.keep_going);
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
    // A node ends its whole process group. And after Ctrl-C, ssh stays to tell it that its lifeline is cut.
    // With no terminal, it cannot be stopped at a prompt either.
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
}

/// The status as a shell gives it.
fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(failure::OWN, |code| code as u8)
}
