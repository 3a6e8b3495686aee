//! Groups. A handle keeps settings, from which each run makes a [`tollfree::Group`].

use std::ffi::{c_char, c_int};

use libc::EINVAL;
use tollfree::Counters;

use crate::arguments::{Opaque, free, given, text};
use crate::failure::refuse;
use crate::locks::ShortLock;
use crate::outcome::{answer, handle, status};
use crate::policy::{self, Callback};
use crate::settings::Settings;

export!(tollfree_group_new, tollfree_group_free, tollfree_group_set, tollfree_group_run, tollfree_group_count);
export!(tollfree_group_policy);

struct Group {
    settings: ShortLock<Settings>,
    /// The counters of the latest run.
    counters: ShortLock<Option<Counters>>,
}

type First = extern "C-unwind" fn(usize, Opaque);

extern "C" fn tollfree_group_new() -> *mut Group {
    handle(|| Ok(Group { settings: ShortLock::new(Settings::new()), counters: ShortLock::new(None) }))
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
        let run = group.settings.lock().to_group();
        *group.counters.lock() = Some(run.counters());
        let main = |client| {
            tollfree_fiber::name_stack_setting("\"stack_size\" with tollfree_group_set");
            first(client, arg);
        };
        // SAFETY: the C manual passes the rules of fibers on to the program.
        unsafe { run.run(main) }?;
        Ok(())
    })
}

unsafe extern "C" fn tollfree_group_count(group: Option<&Group>, key: *const c_char) -> i64 {
    answer(|| {
        let group = given(group, "group")?;
        let count = match text(key, "key")? {
            "calls" => Counters::calls,
            "crossings" => Counters::crossings,
            key => return refuse(EINVAL, format!("there is no count {key:?}: write calls or crossings")),
        };
        Ok(group.counters.lock().as_ref().map_or(0, count).cast_signed())
    })
}
