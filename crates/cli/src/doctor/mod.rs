//! `tollfree doctor`: why a process or a program gains nothing, and what to do about it.

mod causes;
mod probes;
mod program;
mod rules;

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;
use std::time::Duration;
use std::{io, thread};

use clap::Args;
use serde_json::{Value, json};
use tollfree_startup::seccomp::Filters;

pub use self::causes::{Cause, Finding};
use self::probes::Delays;
pub use self::probes::obstacle_in_process;
use crate::failure::Failure;
use crate::inspect::{self, Sample, Subject};
use crate::run;
use crate::text::{self, printable};

/// What follows `tollfree doctor`.
#[derive(Args)]
pub struct Options {
    /// What to watch with its descendants, or a program to look at without running it
    #[arg(value_name = Subject::SPELLING)]
    subject: OsString,

    /// Watch the running processes with this name, even if a program in PATH has it too
    #[arg(long)]
    running: bool,

    /// How long to watch a process
    #[arg(long = "for", value_name = "TIME", default_value = "1s", value_parser = text::parse_period)]
    period: Duration,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What was found about one subject.
struct Report {
    title: String,
    /// Whether a gain was seen.
    gaining: bool,
    findings: Vec<Finding>,
}

/// # Safety
///
/// The process must have only one thread.
#[allow(unsafe_code)] // It tries the seccomp filters in a child that is forked without libc.
pub unsafe fn examine(options: &Options) -> Result<ExitCode, Failure> {
    let name = options.subject.as_os_str();
    let is_file = || !options.running && (name.as_encoded_bytes().contains(&b'/') || program::locate(name).is_ok());
    let subject = Subject::parse(&name.to_string_lossy()).map_err(Failure::own)?;
    let report = if matches!(subject, Subject::Name(_)) && is_file() {
        // SAFETY: the caller answers for the threads, and nothing has started one.
        examine_program(name, |filters| unsafe { run::allows_tollfree(filters) })?
    } else {
        watch(&subject, options.period).map_err(|error| match subject {
            Subject::Name(_) if !options.running && error.kind() == io::ErrorKind::NotFound => {
                Failure::own(format_args!("{error}, and it is not in PATH"))
            }
            _ => Failure::own(error),
        })?
    };
    let no_gain = !report.gaining && report.findings.iter().any(|finding| finding.cause.prevents_gain());
    let (verdict, sentence) = match (report.gaining, no_gain) {
        (true, _) => ("gaining", "tollfree is saving it crossings"),
        (_, true) => ("no-gain", "there will be no gain"),
        _ => ("ready", "nothing stands in the way, once it is busy with a peer that also uses tollfree"),
    };
    let printed = if options.json {
        let findings: Value = report.findings.iter().map(Finding::json).collect();
        text::print_json(json!({"subject": report.title, "verdict": verdict, "findings": findings}))
    } else {
        let finding = |finding| {
            format!(
                "
{finding}"
            )
        };
        text::print(&format!(
            "{}: {sentence}\n{}",
            report.title,
            report.findings.iter().map(finding).collect::<String>()
        ))
    };
    printed.map(|()| u8::from(no_gain).into()).map_err(Failure::own)
}

fn examine_program(name: &OsStr, allows_tollfree: impl FnOnce(Filters) -> bool) -> Result<Report, Failure> {
    let title = printable(&name.to_string_lossy());
    let found = program::locate(name).and_then(|path| program::obstacle(&path));
    let obstacle = found.map_err(|error| Failure::own(format!("cannot examine '{title}': {error}")))?;
    Ok(Report {
        title,
        gaining: false,
        findings: obstacle.into_iter().chain(probes::surroundings(allows_tollfree)).collect(),
    })
}

fn watch(subject: &Subject, period: Duration) -> io::Result<Report> {
    let all = inspect::open_all(subject, false)?;
    let (pid, title, targets) = (all[0].pid, all[0].title(), inspect::owners(all));
    if targets.is_empty() {
        return Ok(Report { title, gaining: false, findings: probes::without_counters(pid).into_iter().collect() });
    }
    let (before, delays) = (Sample::take_all(&targets), Delays::start(&targets));
    thread::sleep(period);
    let after = Sample::take_all(&targets);
    let mut findings: Vec<_> =
        before.iter().zip(&after).flat_map(|(before, after)| rules::apply(before, after)).collect();
    if let Some(finding) = targets.iter().find_map(|target| probes::unpatched(target.pid)) {
        // Its connections never get as far as a reason of their own.
        findings.retain(|other| !matches!(other.cause, Cause::ShortConnections | Cause::Unpatched));
        findings.push(finding);
    }
    findings.extend(delays.crowding());
    findings.extend(targets.iter().find_map(|target| probes::quota(target.pid)));
    // A server's workers tend to have the same findings.
    findings.sort_by_key(|finding| (!finding.cause.prevents_gain(), finding.cause));
    findings.dedup_by_key(|finding| finding.cause);
    let gaining = before.iter().zip(&after).any(|(before, after)| rules::is_gaining(before, after));
    // Where other connections gain, short ones cost nothing and need no remark.
    findings.retain(|finding| !gaining || finding.cause != Cause::ShortConnections);
    Ok(Report { title, gaining, findings })
}
