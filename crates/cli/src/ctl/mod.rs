//! `tollfree ctl`: changing a running process through its pages. It takes each change in at its next call.

mod change;

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use clap::Args;
use serde_json::{Value, json};
use tollfree_observe::group::{Group, Place, Pool, SETS};

use self::change::{Change, Setting};
use crate::inspect::{self, PoolSample, Target};
use crate::text::{self, printable};

/// The end of the help.
pub const KEYS: &str = "\
Changes:
  off | on                      move every connection to the kernel, or let them leave it again
  spin=auto|off                 whether a waiting thread may spin
  GROUP.wait=MODE               the wait mode of all a group's pools
  GROUP.SET.wait=MODE           that of the pool that takes SET: net, file or blocking
  GROUP.SET.concurrency=N       how many of its workers may run at once
  GROUP.SET.nice=N              their priority, from -20 to 19
  GROUP.SET.cpus=LIST           their CPUs, such as 0,2-3

MODE is adaptive, none, any, some:COUNT:TIME or all:TIME, where TIME is such as 250us.";

/// What follows `tollfree ctl`.
#[derive(Args)]
pub struct Options {
    /// The process
    #[arg(value_parser = text::parse_pid)]
    pid: u32,

    /// What to change; if one is wrong, none is made
    #[arg(value_name = "off|on|KEY=VALUE", required = true, value_parser = Change::parse)]
    changes: Vec<Change>,

    /// Leave out its descendants
    #[arg(long)]
    alone: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn apply(options: &Options) -> io::Result<()> {
    let mut targets = inspect::family_in_use(options.pid, options.alone)?;
    options.changes.iter().try_for_each(|change| check(change, &targets)).map_err(io::Error::other)?;
    let mut done = Vec::new();
    // A child that made its page during one pass may have copied its parent's old switches, so look once more.
    for _ in 0..2 {
        for target in &targets {
            let made: Vec<_> = options.changes.iter().filter(|change| make(change, target)).collect();
            if !made.is_empty() && done.iter().all(|(pid, _, _)| *pid != target.pid) {
                done.push((target.pid, target.name.clone(), made.iter().map(ToString::to_string).collect::<Vec<_>>()));
            }
        }
        targets = inspect::family(options.pid, options.alone).unwrap_or_default();
    }
    if options.json {
        let processes = done.iter().map(|(pid, name, made)| json!({"pid": pid, "name": name, "changes": made}));
        return text::print_json(json!({"processes": processes.collect::<Value>()}));
    }
    let line = |(pid, name, made): &(u32, String, Vec<String>)| {
        printable(&format!("{name} (pid {pid}): {}", made.join(" "))) + "\n"
    };
    text::print(&done.iter().map(line).collect::<String>())
}

/// Says why a change would reach nothing, or cannot be made.
fn check(change: &Change, targets: &[Target]) -> Result<(), String> {
    let Change::Pool(path, setting) = change else {
        let any = targets.iter().any(|target| !target.sockets.is_empty());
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
        Some(rest) => match SETS.into_iter().find(|set| rest.eq_ignore_ascii_case(&format!(".{set}"))) {
            None => return Vec::new(),
            set => set,
        },
        None => return Vec::new(),
    };
    let takes = |pool: PoolSample| set.is_none_or(|set| pool.calls.contains(&set));
    group.pools.iter().filter(|pool| PoolSample::take(pool).is_some_and(takes)).collect()
}
