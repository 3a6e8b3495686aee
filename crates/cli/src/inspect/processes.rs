//! The host's processes, and how they are related.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::num::NonZero;
use std::path::PathBuf;
use std::{fs, io, panic, thread};

use procfs::FromRead;
use procfs::process::{Process, Stat};
use tollfree_startup::environment::LIBRARY_VARIABLE;

/// Every process that `/proc` shows, but for this one.
pub fn pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|&pid| pid != std::process::id())
}

pub fn stat(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// How long each of a process's threads has been ready to run without a CPU, in nanoseconds.
pub fn run_delays(pid: u32) -> Vec<(u32, u64)> {
    let delay = |task: fs::DirEntry| {
        let figures = fs::read_to_string(task.path().join("schedstat")).ok()?;
        Some((task.file_name().to_str()?.parse().ok()?, figures.split(' ').nth(1)?.parse().ok()?))
    };
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().filter_map(delay).collect()
}

/// A process's name. Node calls its first thread `MainThread`, which would name the process too.
pub fn name(pid: u32) -> io::Result<String> {
    let name = fs::read(format!("/proc/{pid}/comm"))?;
    let name = String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name));
    Ok(name.ends_with("MainThread").then(|| program_name(pid)).flatten().unwrap_or_else(|| name.into_owned()))
}

/// The path of a process's program, even if an upgrade has replaced the file.
pub fn program(pid: u32) -> Option<PathBuf> {
    let path = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    Some(path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map(PathBuf::from).unwrap_or(path))
}

/// The last part of that path.
pub fn program_name(pid: u32) -> Option<String> {
    Some(program(pid)?.file_name()?.to_string_lossy().into_owned())
}

/// The eldest of a process's unbroken line of ancestors that run the same program, as a server's master is to its workers.
pub fn master(mut pid: u32) -> u32 {
    let Some(own) = program(pid) else { return pid };
    while let Some(parent) = stat(pid).map(|stat| stat.ppid as u32).filter(|&it| program(it).as_ref() == Some(&own)) {
        pid = parent;
    }
    pid
}

/// Whether a process has the library or the image, which may have been mapped from the command's own file.
pub fn is_launched(pid: u32) -> bool {
    let maps = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps")).unwrap_or_default()).into_owned();
    let named = || Process::new(pid as i32).ok()?.environ().ok()?.remove(OsStr::new(LIBRARY_VARIABLE));
    maps.contains("/libtollfree") || named().is_some_and(|path| maps.contains(&*path.to_string_lossy()))
}

/// These processes and all their descendants, each once, and each after its parent.
pub fn with_descendants(ancestors: &[u32]) -> Vec<u32> {
    let (mut children, chosen) = (HashMap::<u32, Vec<u32>>::new(), HashSet::<&u32>::from_iter(ancestors));
    let parents: HashMap<_, _> = pids().filter_map(|pid| Some((pid, stat(pid)?.ppid as u32))).collect();
    parents.iter().for_each(|(&pid, &parent)| children.entry(parent).or_default().push(pid));
    children.values_mut().for_each(|pids| pids.sort_unstable());
    // Numbers that were reused during the pass could make a loop.
    let line = |pid: u32| std::iter::successors(parents.get(&pid), |&parent| parents.get(parent)).take(parents.len());
    let is_eldest = |pid: &&u32| !line(**pid).any(|ancestor| chosen.contains(ancestor));
    let (mut found, mut next) = (Vec::from_iter(ancestors.iter().filter(is_eldest).copied()), 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

/// Asks something of each process, in order, on a few threads. Reading 100,000 descriptors takes the kernel a while.
pub fn ask_each<T: Send>(pids: &[u32], ask: impl Fn(u32) -> T + Sync) -> Vec<T> {
    const MOST_THREADS: usize = 4;
    const LEAST_EACH: usize = 64;
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    let answer = |part: &[u32]| Vec::from_iter(part.iter().map(|&pid| ask(pid)));
    let mut parts = pids.chunks(pids.len().div_ceil(threads).max(LEAST_EACH));
    let own = parts.next().unwrap_or_default();
    thread::scope(|scope| {
        let others =
            Vec::from_iter(parts.map(|part| (part, thread::Builder::new().spawn_scoped(scope, || answer(part)))));
        let joined = others.into_iter().flat_map(|(part, thread)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)),
            Err(_) => answer(part),
        });
        answer(own).into_iter().chain(joined).collect()
    })
}
