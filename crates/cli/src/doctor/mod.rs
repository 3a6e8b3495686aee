//! `tollfree doctor`: why a process or a program gains nothing, and what to do about it.

mod causes;
mod gateways;
mod probes;
mod program;
mod rules;
mod silence;
mod verdict;

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{io, thread};

use clap::Args;
use serde_json::{Value, json};
use tollfree_startup::seccomp::Filters;

pub use self::causes::{Cause, Finding};
use self::probes::Delays;
pub use self::probes::obstacle_in_process;
use self::verdict::{Evidence, Traffic, Verdict};
use crate::failure::Failure;
use crate::inspect::{self, Gateway, Sample, Subject, Target};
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
    evidence: Evidence,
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
    let Report { title, evidence, mut findings } = report;
    let verdict = Verdict::of(evidence, &findings);
    // Where other connections gain, short ones need no remark.
    findings.retain(|finding| !verdict.is_gain() || finding.cause != Cause::ShortConnections);
    let printed = if options.json {
        let findings: Value = findings.iter().map(Finding::json).collect();
        text::print_json(json!({"subject": title, "verdict": verdict.id, "why": verdict.why, "findings": findings}))
    } else {
        let findings: String = findings.iter().map(|finding| format!("\n{finding}")).collect();
        text::print(&format!("{title}: {}: {}.\n{findings}", verdict.id, verdict.why))
    };
    printed.map(|()| u8::from(verdict.is_no_gain()).into()).map_err(Failure::own)
}

fn examine_program(name: &OsStr, allows_tollfree: impl FnOnce(Filters) -> bool) -> Result<Report, Failure> {
    let title = printable(&name.to_string_lossy());
    let found = program::locate(name).and_then(|path| program::obstacle(&path));
    let obstacle = found.map_err(|error| Failure::own(format!("cannot examine '{title}': {error}")))?;
    Ok(Report {
        title,
        evidence: Evidence::File,
        findings: obstacle
            .or_else(|| program::indirect_start(name))
            .into_iter()
            .chain(probes::surroundings(allows_tollfree))
            .collect(),
    })
}

fn watch(subject: &Subject, period: Duration) -> io::Result<Report> {
    let family = inspect::open_all(subject, false)?;
    let title = family[0].title();
    if !family.iter().any(Target::has_pages) {
        if let Some(gateway) = Gateway::among(family.iter().map(|target| target.pid)).first() {
            let carried = gateway.peers().iter().map(|peer| peer.carried).fold(0, u64::saturating_add);
            let findings = gateways::faults(gateway);
            return Ok(Report { title, evidence: Evidence::Gateway(carried), findings });
        }
        // The first may be a wrapper that is launched, above a server that is not.
        let suspects = family[1..].iter().filter(|target| !target.files.sockets.is_empty()).chain(&family[..1]);
        let finding = suspects.into_iter().find_map(|target| probes::without_counters(target.pid));
        let findings = Vec::from_iter(finding.or_else(|| silence::explain(&family, period)));
        return Ok(Report { title, evidence: Evidence::NoCounters, findings });
    }
    let targets = inspect::owners(family);
    let (delays, before, start) = (Delays::start(&targets), Sample::take_counts(&targets), Instant::now());
    // What does not depend on the last sample is looked at while the time passes.
    let sleep_until = |time: Duration| thread::sleep(time.saturating_sub(start.elapsed()));
    let unpatched = targets.iter().find_map(|target| probes::unpatched(target.pid));
    sleep_until(period / 2);
    let is_still = |(before, now): (&Sample, Sample)| now.groups.is_empty() && now.totals() == before.totals();
    let is_silent = before.iter().zip(Sample::take_counts(&targets)).all(is_still);
    let unseen = is_silent.then(|| silence::explain(&targets, period / 2)).flatten();
    sleep_until(period);
    let (mut after, crowding) = (Sample::take_counts(&targets), delays.crowding());
    if after.iter().any(rules::needs_addresses) {
        after = Sample::take_all(&targets);
    }
    let samples = || before.iter().zip(&after);
    let mut findings = rules::apply(samples());
    if let Some(finding) = unpatched {
        // Its connections never get as far as a reason of their own.
        findings.retain(|other| !matches!(other.cause, Cause::ShortConnections | Cause::Unpatched));
        findings.push(finding);
    }
    let mut traffic =
        samples().map(|(before, after)| rules::traffic(before, after)).fold(Traffic::default(), Traffic::plus);
    let has_batches = samples().any(|(before, after)| rules::has_batches(before, after));
    if traffic == Traffic::default() && after.iter().all(|sample| sample.groups.is_empty()) {
        // Connections still count as promoted while they wait for a link to come back.
        let unseen = unseen.or_else(|| gateways::stall(&targets));
        let so_far = after.iter().filter(|_| unseen.is_none()).map(rules::traffic_so_far);
        traffic = so_far.fold(traffic, Traffic::plus);
        findings.extend(unseen);
    }
    findings.extend(crowding);
    findings.extend(probes::quota(targets[0].pid));
    // A server's workers tend to have the same findings.
    findings.sort_by_key(|finding| (!finding.cause.prevents_gain(), finding.cause));
    findings.dedup_by_key(|finding| finding.cause);
    Ok(Report { title, evidence: if has_batches { Evidence::Batches } else { Evidence::Bytes(traffic) }, findings })
}
