//! Groups. A handle keeps settings, from which each run makes a [`tollfree::Group`].

use std::ffi::{c_char, c_int};
use std::io;

use libc::{EINVAL, ESRCH};
use tollfree::{Counters, GroupHandle, Monitor, RemoteHandle};

use crate::arguments::{Opaque, Out, free, given, store_result, text};
use crate::failure::{Result, refuse};
use crate::fiber::Task;
use crate::locks::ShortLock;
use crate::outcome::{answer, from_panic, handle, run_callback, status};
use crate::policy::{self, Callback};
use crate::settings::Settings;

export!(tollfree_group_new, tollfree_group_free, tollfree_group_set, tollfree_group_run, tollfree_group_count);
export!(tollfree_group_policy, tollfree_group_try_run, tollfree_group_stop, tollfree_group_attach);
export!(tollfree_spawn_on, tollfree_remote_join, tollfree_remote_cancel, tollfree_remote_detach);
export!(tollfree_monitor_open, tollfree_monitor_count, tollfree_monitor_free);

struct Group {
    settings: ShortLock<Settings>,
    latest_run: ShortLock<Option<(Counters, GroupHandle)>>,
}

type First = extern "C-unwind" fn(usize, Opaque);
type FallibleFirst = extern "C-unwind" fn(usize, Opaque) -> c_int;
type Work = extern "C-unwind" fn(Opaque) -> c_int;
type Remote = RemoteHandle<Opaque>;

impl Group {
    fn prepare_run(&self) -> tollfree::Group {
        let run = self.settings.lock().to_group();
        *self.latest_run.lock() = Some((run.counters(), run.handle()));
        run
    }

    fn handle(&self) -> Result<GroupHandle> {
        let latest = self.latest_run.lock().as_ref().map(|run| run.1.clone());
        latest.map_or_else(|| refuse(ESRCH, "the group has yet to be run: call tollfree_group_run first"), Ok)
    }
}

/// Calls a client's first function.
fn as_first<T>(first: impl FnOnce() -> T) -> T {
    tollfree_fiber::name_stack_setting("\"stack_size\" with tollfree_group_set");
    first()
}

extern "C" fn tollfree_group_new() -> *mut Group {
    handle(|| Ok(Group { settings: ShortLock::new(Settings::new()), latest_run: ShortLock::new(None) }))
}

extern "C" fn tollfree_group_free(group: Option<Box<Group>>) -> c_int {
    free(group, "group")
}

unsafe extern "C" fn tollfree_group_set(group: Option<&Group>, key: *const c_char, value: *const c_char) -> c_int {
    status(|| {
        let (group, key, value) = (given(group, "group")?, text(key, "key")?, text(value, "value")?);
        let outcome = group.settings.lock().set(key, value);
        outcome.or_else(|advice| refuse(EINVAL, format!("cannot set {key:?} to {value:?}: {advice}")))
    })
}

extern "C" fn tollfree_group_policy(group: Option<&Group>, policy: Option<Callback>, arg: Opaque) -> c_int {
    status(|| {
        let (group, policy) = (given(group, "group")?, given(policy, "policy")?);
        group.settings.lock().schedule = policy::schedule(policy, arg);
        Ok(())
    })
}

unsafe extern "C" fn tollfree_group_run(group: Option<&Group>, first: Option<First>, arg: Opaque) -> c_int {
    status(|| {
        let (group, first) = (given(group, "group")?, given(first, "first")?);
        // SAFETY: the C manual passes the rules of fibers on to the program, here and below.
        unsafe { group.prepare_run().run(|client| as_first(|| first(client, arg))) }?;
        Ok(())
    })
}

unsafe extern "C" fn tollfree_group_try_run(group: Option<&Group>, first: Option<FallibleFirst>, arg: Opaque) -> c_int {
    status(|| {
        let (group, first) = (given(group, "group")?, given(first, "first")?);
        group.prepare_run().try_run(|client| as_first(|| run_callback(|| first(client, arg))))?;
        Ok(())
    })
}

extern "C" fn tollfree_group_stop(group: Option<&Group>) -> c_int {
    status(|| given(group, "group")?.handle().map(|handle| handle.stop()))
}

unsafe extern "C" fn tollfree_group_attach(group: Option<&Group>, first: Option<Work>, arg: Opaque) -> c_int {
    status(|| {
        let (group, first) = (given(group, "group")?, given(first, "first")?);
        let outcome: io::Result<()> = group.handle()?.attach(|| as_first(|| run_callback(|| first(arg))))?;
        Ok(outcome?)
    })
}

extern "C" fn tollfree_spawn_on(group: Option<&Group>, client: usize, task: Option<Task>, arg: Opaque) -> *mut Remote {
    handle(|| {
        let (group, task) = (given(group, "group")?, given(task, "task")?);
        Ok(group.handle()?.spawn_on(client, move || task(arg))?)
    })
}

unsafe extern "C" fn tollfree_remote_join(remote: *mut Remote, result: Out<Opaque>) -> c_int {
    status(|| {
        // The handle stays in place meanwhile, so that another can cancel with it.
        let waited = given(remote.as_ref(), "remote")?;
        tollfree::shielded(|| tollfree_fiber::watch_remote_end(waited))?;
        let joined = Box::from_raw(remote).join();
        let value =
            joined.map_err(|panic| panic.downcast::<io::Error>().map_or_else(from_panic, |error| (*error).into()))?;
        store_result(result, value);
        Ok(())
    })
}

extern "C" fn tollfree_remote_cancel(remote: Option<&Remote>) -> c_int {
    status(|| given(remote, "remote").map(Remote::cancel))
}

extern "C" fn tollfree_remote_detach(remote: Option<Box<Remote>>) -> c_int {
    free(remote, "remote")
}

unsafe extern "C" fn tollfree_group_count(group: Option<&Group>, key: *const c_char) -> i64 {
    answer(|| {
        let group = given(group, "group")?;
        let count = match text(key, "key")? {
            "calls" => Counters::calls,
            "crossings" => Counters::crossings,
            key => return refuse(EINVAL, format!("there is no count {key:?}: write calls or crossings")),
        };
        Ok(group.latest_run.lock().as_ref().map_or(0, |run| count(&run.0)).cast_signed())
    })
}

unsafe extern "C" fn tollfree_monitor_open(name: *const c_char, process: libc::pid_t) -> *mut Monitor {
    handle(|| match (text(name, "name")?, process) {
        (name, 0) => Ok(Monitor::open(name)?),
        (name, 1..) => Ok(Monitor::open_in(process.cast_unsigned(), name)?),
        _ => refuse(EINVAL, format!("process is {process}, which is negative")),
    })
}

unsafe extern "C" fn tollfree_monitor_count(monitor: Option<&Monitor>, key: *const c_char) -> i64 {
    answer(|| {
        let monitor = given(monitor, "monitor")?;
        let count = match text(key, "key")? {
            "calls" => monitor.calls(),
            "crossings" => monitor.crossings(),
            "fibers" => monitor.fibers(),
            "clients" => monitor.clients() as u64,
            "process" => monitor.process().into(),
            "running" => monitor.is_running().into(),
            key => {
                let keys = "calls, crossings, fibers, clients, process or running";
                return refuse(EINVAL, format!("there is no count {key:?}: write {keys}"));
            }
        };
        Ok(count.try_into().unwrap_or(i64::MAX))
    })
}

extern "C" fn tollfree_monitor_free(monitor: Option<Box<Monitor>>) -> c_int {
    free(monitor, "monitor")
}
