//! The keys and values of `tollfree_group_set`. Those that `tollfree ctl` has too are written as they are there.

use std::num::NonZero;
use std::thread;

use tollfree::{Calls, Group, Pool, Schedule, Sets, Wait};
use tollfree_fiber::MOST_SHARES;
use tollfree_observe::group;
use tollfree_observe::spelling::{self, number};
use tollfree_socket::settings::parse_size;

/// The sets of libc's calls, in the order of their bits in the header.
pub const REDIRECTABLE: [(&str, Sets); 8] = [
    ("sockets", Sets::SOCKETS),
    ("waits", Sets::WAITS),
    ("sleeps", Sets::SLEEPS),
    ("files", Sets::FILES),
    ("names", Sets::NAMES),
    ("stdio", Sets::STDIO),
    ("children", Sets::CHILDREN),
    ("locks", Sets::LOCKS),
];

/// The single calls, in the order of [`group::CALLS`], and then the closures of `tollfree_blocking`.
const CALLS: [Calls; group::CALLS.len() + 1] = [
    Calls::ACCEPT,
    Calls::CONNECT,
    Calls::SEND,
    Calls::RECEIVE,
    Calls::OPEN,
    Calls::READ,
    Calls::WRITE,
    Calls::SYNC,
    Calls::CLOSE,
    Calls::OTHER,
    Calls::BLOCKING,
];
const BLOCKING: usize = CALLS.len() - 1;
const KEYS: &str = "the keys are name, clients, cpus, stack_size, wait, schedule, redirect, SETS.pool, and SET.wait, \
                    .cpus, .nice and .concurrency";

/// What has been set. The rest keeps [`Group`]'s defaults.
#[derive(Default)]
pub struct Settings {
    name: Option<String>,
    clients: Option<usize>,
    cpus: Vec<usize>,
    stack_size: Option<usize>,
    wait: Option<Wait>,
    pub schedule: Schedule,
    redirected: Option<Sets>,
    /// No call is in two of them.
    pools: Vec<PoolSettings>,
    processors: usize,
}

#[derive(Clone, Copy, Default)]
enum Kind {
    #[default]
    Inline,
    Polled,
    Threads(usize),
}

#[derive(Clone, Default)]
struct PoolSettings {
    /// Places in [`CALLS`].
    sets: Vec<usize>,
    kind: Kind,
    wait: Option<Wait>,
    cpus: Vec<usize>,
    nice: Option<i32>,
    concurrency: Option<usize>,
}

impl Settings {
    pub fn new() -> Self {
        // This reads files, which may park a fiber, so it cannot wait until the settings are locked.
        Self { processors: thread::available_parallelism().map_or(1, NonZero::get), ..Self::default() }
    }

    /// Changes one setting, or says what to write and changes nothing.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let key = key.trim().to_ascii_lowercase();
        match key.split_once('.').map_or((None, &*key), |(sets, key)| (Some(sets), key)) {
            (None, "name") => self.name = Some(value.into()),
            (None, "clients") => self.clients = Some(number(value, 1..=4096)?),
            (None, "cpus") => self.cpus = spelling::cpus(value.trim())?,
            (None, "stack_size") => self.stack_size = Some(stack_size(value)?),
            (None, "wait") => self.wait = Some(wait(value)?),
            (None, "schedule") => self.schedule = schedule(value)?,
            (None, "redirect") => self.redirected = Some(redirected(value)?),
            (None, _) => return Err(KEYS.into()),
            (Some(sets), "pool") => {
                self.add_pool(sets.split('+').map(set).collect::<Result<Vec<_>, _>>()?.concat(), kind(value)?)?
            }
            (Some(name), key) => self.change_pool(set(name)?, key, value)?,
        }
        Ok(())
    }

    fn add_pool(&mut self, sets: Vec<usize>, kind: Kind) -> Result<(), String> {
        if sets.contains(&BLOCKING) && !matches!(kind, Kind::Threads(_)) {
            return Err("only threads can take blocking calls".into());
        }
        self.pools.retain_mut(|earlier| {
            earlier.sets.retain(|set| !sets.contains(set));
            !earlier.sets.is_empty()
        });
        self.pools.push(PoolSettings { sets, kind, ..PoolSettings::default() });
        Ok(())
    }

    /// Changes each pool that carries any of these calls.
    fn change_pool(&mut self, calls: Vec<usize>, key: &str, value: &str) -> Result<(), String> {
        let mut pools = self.pools.clone();
        let is_unrouted = |call: &&usize| pools.iter().all(|pool| !pool.sets.contains(call));
        let sets: Vec<_> = calls.iter().filter(is_unrouted).copied().collect();
        if !sets.is_empty() {
            // Where a `Group` sends these if it is not told.
            let kind = if sets == [BLOCKING] { Kind::Threads(self.processors) } else { Kind::Inline };
            pools.push(PoolSettings { sets, kind, ..PoolSettings::default() });
        }
        let mut carriers = pools.iter_mut().filter(|pool| pool.sets.iter().any(|call| calls.contains(call)));
        carriers.try_for_each(|pool| pool.set(key, value))?;
        self.pools = pools;
        Ok(())
    }

    pub fn to_group(&self) -> Group {
        let group = with(Group::new().schedule(self.schedule.clone()), self.name.as_deref(), Group::name);
        let group = with(group, self.clients, Group::clients);
        let group = with(group, listed(&self.cpus), Group::cpus);
        let group = with(group, self.stack_size, Group::stack_size);
        let group = with(group, self.wait, Group::wait);
        let group = with(group, self.redirected, Group::redirect);
        self.pools.iter().fold(group, |group, pool| {
            let calls = pool.sets.iter().fold(CALLS[pool.sets[0]], |calls, &set| calls | CALLS[set]);
            group.pool(calls, pool.to_pool())
        })
    }
}

impl PoolSettings {
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        match (key, self.kind) {
            ("wait", _) => self.wait = Some(wait(value)?),
            ("cpus", Kind::Polled | Kind::Threads(_)) => self.cpus = spelling::cpus(value.trim())?,
            ("nice", Kind::Threads(_)) => self.nice = Some(number(value, -20..=19)?),
            ("concurrency", Kind::Threads(_)) => self.concurrency = Some(number(value, 1..=65_536)?),
            ("cpus" | "nice" | "concurrency", _) => {
                return Err("this kind of pool has no such setting: first set its pool to threads:COUNT".into());
            }
            _ => return Err(KEYS.into()),
        }
        Ok(())
    }

    fn to_pool(&self) -> Pool {
        let pool = match self.kind {
            Kind::Inline => Pool::inline(),
            Kind::Polled => Pool::polled(),
            Kind::Threads(count) => Pool::threads(count),
        };
        let pool = with(pool, self.wait, Pool::wait);
        let pool = with(pool, listed(&self.cpus), Pool::cpus);
        let pool = with(pool, self.nice, Pool::nice);
        with(pool, self.concurrency, Pool::concurrency)
    }
}

fn with<B, T>(builder: B, value: Option<T>, set: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

fn listed(cpus: &[usize]) -> Option<Vec<usize>> {
    (!cpus.is_empty()).then(|| cpus.to_vec())
}

fn set(name: &str) -> Result<Vec<usize>, String> {
    let single = |name| group::CALLS.iter().position(|call| *call == name).map(|call| vec![call]);
    match name.trim() {
        "net" => Ok((0..4).collect()),
        "file" => Ok((4..8).collect()),
        "blocking" => Ok(vec![BLOCKING]),
        name => {
            single(name).ok_or_else(|| format!("a set is net, file or blocking, or one of {}", group::CALLS.join(", ")))
        }
    }
}

fn redirected(value: &str) -> Result<Sets, String> {
    let named = || REDIRECTABLE.into_iter().chain([("all", Sets::ALL), ("none", Sets::NONE)]);
    let find = |name: &str| Some(named().find(|set| set.0.eq_ignore_ascii_case(name.trim()))?.1);
    let sets = value.split('+').try_fold(Sets::NONE, |all, name| Some(all | find(name)?));
    sets.ok_or_else(|| {
        format!("write any of these, joined by +: {}", Vec::from_iter(named().map(|set| set.0)).join(", "))
    })
}

fn kind(value: &str) -> Result<Kind, String> {
    Ok(match value.to_ascii_lowercase().split(':').map(str::trim).collect::<Vec<_>>()[..] {
        ["inline"] => Kind::Inline,
        ["polled"] => Kind::Polled,
        ["threads", count] => Kind::Threads(number(count, 1..=65_536)?),
        _ => return Err("write inline, polled or threads:COUNT".into()),
    })
}

fn schedule(value: &str) -> Result<Schedule, String> {
    Ok(match &value.to_ascii_lowercase().split(':').map(str::trim).collect::<Vec<_>>()[..] {
        ["round_robin"] => Schedule::round_robin(),
        ["priority"] => Schedule::priority(),
        ["earliest_deadline"] => Schedule::earliest_deadline(),
        ["shares", weights @ ..] if (1..=MOST_SHARES).contains(&weights.len()) => {
            Schedule::shares(weights.iter().map(|weight| number(weight, 1..=u32::MAX)).collect::<Result<Vec<_>, _>>()?)
        }
        ["shares", ..] => return Err(format!("write 1 to {MOST_SHARES} weights, as in shares:4:1")),
        ["random", seed] => Schedule::random(number(seed, 0..=u64::MAX)?),
        _ => return Err("write round_robin, priority, earliest_deadline, shares:WEIGHT:... or random:SEED".into()),
    })
}

fn stack_size(value: &str) -> Result<usize, String> {
    let size = parse_size(value.as_bytes()).ok().filter(|size| (16 << 10..=1 << 30).contains(size));
    size.map(|size| size as usize).ok_or_else(|| "write a size from 16K to 1G, such as 256K or 1.5M".into())
}

fn wait(value: &str) -> Result<Wait, String> {
    Ok(match spelling::wait(value)? {
        group::Wait::Adaptive => Wait::adaptive(),
        group::Wait::None => Wait::none(),
        group::Wait::Some(group::Wait::ALL, timeout) => Wait::all(timeout),
        group::Wait::Some(count, timeout) => Wait::some(count as usize, timeout),
    })
}
