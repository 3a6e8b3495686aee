//! Shared virtual memory.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::Mutex;

use libc::{EINVAL, EPERM};
use tollfree::job::{LockGuard, Space, Team};
use tollfree_fiber::lock;

use super::calls::{answer, array, completing, counter, handle, status, waiting};
use crate::arguments::given;
use crate::failure::refuse;

export!(tollfree_space_new, tollfree_space_close, tollfree_space_part, tollfree_space_lock, tollfree_space_unlock);
export!(tollfree_space_barrier, tollfree_space_count);

struct CSpace {
    space: Space,
    parts: usize,
    /// They borrow the space, which stays in its box until they have gone.
    held: Mutex<BTreeMap<u64, LockGuard<'static>>>,
}

unsafe extern "C" fn tollfree_space_new(team: Option<&Team>, lengths: *const usize, count: usize) -> *mut CSpace {
    handle(|| {
        let (team, lengths) = (given(team, "team")?, array(lengths, count, "lengths")?);
        completing(|| Space::new(team, lengths)).map(|space| CSpace { space, parts: count, held: Mutex::default() })
    })
}

unsafe extern "C" fn tollfree_space_close(space: *mut CSpace) -> c_int {
    status(|| {
        let held = std::mem::take(&mut *lock(&given(space.as_ref(), "space")?.held));
        drop(held);
        completing(|| Box::from_raw(space).space.close())
    })
}

extern "C" fn tollfree_space_part(space: Option<&CSpace>, index: usize) -> *mut u8 {
    answer(|| match given(space, "space")? {
        CSpace { space, parts, .. } if index < *parts => Ok(space.part(index).cast()),
        CSpace { parts, .. } => refuse(EINVAL, format!("index is {index}, and the space has {parts} parts")),
    })
}

extern "C" fn tollfree_space_lock(space: Option<&'static CSpace>, number: u64) -> c_int {
    status(|| {
        let CSpace { space, held, .. } = given(space, "space")?;
        waiting(|| space.lock(number)).map(|guard| drop(lock(held).insert(number, guard)))
    })
}

extern "C" fn tollfree_space_unlock(space: Option<&CSpace>, number: u64) -> c_int {
    status(|| {
        let guard = lock(&given(space, "space")?.held).remove(&number);
        guard.map_or_else(
            || refuse(EPERM, format!("this node does not hold lock {number}")),
            |it| completing(|| it.unlock()),
        )
    })
}

extern "C" fn tollfree_space_barrier(space: Option<&CSpace>) -> c_int {
    status(|| given(space, "space").and_then(|CSpace { space, .. }| waiting(|| space.barrier())))
}

unsafe extern "C" fn tollfree_space_count(space: Option<&CSpace>, key: *const c_char) -> i64 {
    answer(|| {
        let cost = given(space, "space")?.space.paging();
        let faults = [("read_faults", cost.read_faults), ("write_faults", cost.write_faults)];
        counter(key, &[faults, [("fetched_bytes", cost.fetched_bytes), ("diff_bytes", cost.diff_bytes)]].concat())
    })
}
