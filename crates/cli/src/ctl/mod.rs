//! `tollfree ctl`: changing a running process through its pages. It takes each change in at its next call.

mod change;
mod lasting;

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use clap::Args;
use serde_json::{Value, json};
use tollfree_observe::group::{Group, Place, Pool};

use self::change::{Change, Setting};
use crate::failure;
use crate::inspect::{self, Subject, Target, processes};
use crate::text::{self, printable};

/// The end of the help.
pub const KEYS: &str = "\
Changes:
  off | on                      move every connection to the kernel, or let them leave it again
  spin=auto|off                 whether a waiting thread may spin
  GROUP.wait=MODE               the wait mode of all a group's pools
  GROUP.SET.wait=MODE           that of the pool that takes SET: net, file, blocking, or a call such as accept
  GROUP.SET.concurrency=N       how many of its workers may run at once
  GROUP.SET.nice=N              their priority, from -20 to 19
  GROUP.SET.cpus=LIST           their CPUs, such as 0,2-3

MODE is adaptive, none, any, some:COUNT:TIME or all:TIME, where TIME is such as 250us.";

/// What follows `tollfree ctl`.
#[derive(Args)]
#[command(override_usage = "tollfree ctl [OPTIONS] <PID|UNIT|CONTAINER|PROGRAM|--all> <CHANGE>...")]
pub struct Options {
    /// What to change it in, unless that is --all, and then the changes; if one is wrong, none is made
    #[arg(value_name = "SUBJECT|CHANGE", required = true)]
    words: Vec<String>,

    /// Change every process that you may control; `off` also holds for those that start later, until `on`
    #[arg(long, conflicts_with = "alone")]
    all: bool,

    /// Leave out its descendants
    #[arg(long)]
    alone: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn apply(options: &Options) -> io::Result<()> {
    let (subject, changes) = parse(options).map_err(io::Error::other)?;
    let switch = changes.iter().rev().find_map(|change| if let Change::Off(off) = change { Some(*off) } else { None });
    let (targets, mut problems) = match &subject {
        Some(subject) => (inspect::open_all(subject, options.alone)?, Vec::new()),
        None => inspect::open_host(),
    };
    if subject.is_some()
        && !targets.iter().any(|it| it.has_pages() || (switch.is_some() && processes::is_launched(it.pid)))
    {
        return Err(inspect::not_in_use(&targets[0]));
    }
    changes.iter().try_for_each(|change| check(change, &targets)).map_err(io::Error::other)?;
    problems.extend(switch.filter(|_| options.all).and_then(|off| lasting::switch_host(off).err()));
    let mut done = BTreeMap::new();
    change_each(&targets, &changes, switch, &mut done);
    // A process that made its page meanwhile may have copied its parent's old switches, so look once more.
    let mut pids = subject.map_or_else(|| processes::pids().collect(), |it| it.pids(options.alone).unwrap_or_default());
    let is_settled = |it: &&Target| !it.sockets.is_empty() && it.sockets.iter().all(|found| found.file().is_ok());
    let settled: HashSet<_> = targets.iter().filter(is_settled).map(|target| target.pid).collect();
    pids.retain(|pid| !settled.contains(pid));
    let late = Vec::from_iter(processes::ask_each(&pids, Target::open).into_iter().flatten());
    change_each(&late, &changes, switch, &mut done);
    if switch == Some(false) && lasting::is_host_off() {
        let whose = if options.all { "root's " } else { "" };
        let place = if options.all && lasting::is_contained() { " outside this container" } else { "" };
        failure::warn(format_args!(
            "new processes still start switched off, until {whose}'tollfree ctl --all on'{place}"
        ));
    }
    report(&done, switch.filter(|_| options.all && problems.is_empty()), options.json)?;
    let last = problems.pop();
    problems.iter().for_each(failure::warn);
    last.map_or(Ok(()), |error| Err(io::Error::other(format!("not all was changed: {error}"))))
}

fn parse(options: &Options) -> Result<(Option<Subject>, Vec<Change>), String> {
    let invalid = |word: &str, why: &str| format!("invalid value '{}': {why}", printable(word));
    let (subject, changes) = options.words.split_at(usize::from(!options.all));
    if changes.is_empty() {
        return Err("name a process or --all, and then a change, as in 'tollfree ctl nginx off'".into());
    }
    let subject = subject.first().map(|word| Subject::parse(word).map_err(|why| invalid(word, why))).transpose()?;
    let changes = changes.iter().map(|word| Change::parse(word).map_err(|why| invalid(word, &why)));
    Ok((subject, changes.collect::<Result<_, _>>()?))
}

/// The name of each process that was changed, and its changes, by pid.
type Done = BTreeMap<u32, (String, Vec<String>)>;

/// `switch` is the last `off` or `on` among the changes.
fn change_each(targets: &[Target], changes: &[Change], switch: Option<bool>, done: &mut Done) {
    for target in targets {
        // A launched process that has no page yet may start the workers, or become one.
        let is_switched = switch.is_some() && (target.has_pages() || processes::is_launched(target.pid));
        if let Some(off) = switch.filter(|&off| is_switched || !off)
            && let Err(error) = lasting::switch_process(target.pid, off)
            && !done.contains_key(&target.pid)
        {
            failure::warn(format_args!(
                "the switch will not reach new programs that {} starts: {error}",
                target.title()
            ));
        }
        let made =
            changes.iter().filter(|change| make(change, target) || (is_switched && matches!(change, Change::Off(_))));
        let made: Vec<_> = made.map(ToString::to_string).collect();
        if !made.is_empty() {
            done.insert(target.pid, (target.name.clone(), made));
        }
    }
}

fn report(done: &Done, host_is_off: Option<bool>, json: bool) -> io::Result<()> {
    if json {
        let processes = done.iter().map(|(pid, (name, made))| json!({"pid": pid, "name": name, "changes": made}));
        return text::print_json(json!({"processes": processes.collect::<Value>()}));
    }
    let lines =
        done.iter().map(|(&pid, (name, made))| format!("{}: {}\n", text::title(name, pid), printable(&made.join(" "))));
    let place = if lasting::is_contained() { " in this container" } else { "" };
    let host =
        (host_is_off == Some(true)).then(|| format!("new processes{place}: off, until 'tollfree ctl --all on'\n"));
    text::print(&lines.chain(host).collect::<String>())
}

/// Says why a change would reach nothing, or cannot be made.
fn check(change: &Change, targets: &[Target]) -> Result<(), String> {
    let Change::Pool(path, setting) = change else {
        let any = matches!(change, Change::Off(_)) || targets.iter().any(|target| !target.sockets.is_empty());
        return if any { Ok(()) } else { Err(format!("'{change}' is for a process that has mapped sockets")) };
    };
    let groups = || targets.iter().flat_map(|target| &target.groups).map(|found| &*found.page);
    let chosen: Vec<_> = groups().flat_map(|group| pools(group, path)).collect();
    if chosen.is_empty() {
        let names: Vec<_> = groups().map(|group| format!("'{}'", printable(&group.name.get()))).collect();
        let names =
            if names.is_empty() { "no group is running".into() } else { format!("there is {}", names.join(", ")) };
        return Err(format!("'{}' names no group or pool: {names}", printable(path)));
    }
    match chosen.iter().all(|pool| matches!(setting, Setting::Wait(_)) || pool.place() == Some(Place::Threads)) {
        true => Ok(()),
        false => {
            Err(format!("'{}' needs GROUP.SET, for a set that worker threads take", printable(&change.to_string())))
        }
    }
}

/// Returns whether the change concerned this process.
fn make(change: &Change, target: &Target) -> bool {
    let switches = target.sockets.iter().map(|found| &found.page.switches);
    let (path, setting) = match change {
        Change::Off(off) => return switches.map(|switches| switches.set_off(*off)).count() > 0,
        Change::Spin(spin) => return switches.map(|switches| switches.set_spin(*spin)).count() > 0,
        Change::Pool(path, setting) => (path, setting),
    };
    let mut any = false;
    for group in target.groups.iter().map(|found| &found.page) {
        for pool in pools(group, path) {
            match setting {
                Setting::Wait(wait) => pool.set_wait(*wait),
                Setting::Concurrency(limit) => pool.concurrency.store(*limit, Relaxed),
                Setting::Nice(nice) => pool.nice.store(*nice, Relaxed),
                Setting::Cpus(cpus) => pool.set_cpus(cpus),
            }
            group.announce_change();
            any = true;
        }
    }
    any
}

/// The pools of a group that `GROUP` or `GROUP.SET` names.
fn pools<'a>(group: &'a Group, path: &str) -> Vec<&'a Pool> {
    let set = match path.strip_prefix(&group.name.get()) {
        Some("") => None,
        Some(rest) => match inspect::routed(u32::MAX).find(|set| rest.eq_ignore_ascii_case(&format!(".{set}"))) {
            None => return Vec::new(),
            set => set,
        },
        None => return Vec::new(),
    };
    let takes = |pool: &Pool| set.is_none_or(|set| inspect::routed(pool.calls.load(Relaxed)).any(|name| name == set));
    group.pools.iter().filter(|pool| pool.place().is_some() && takes(pool)).collect()
}
