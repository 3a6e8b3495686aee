//! Collectives.

use std::ffi::{c_int, c_void};
use std::slice;

use libc::EINVAL;
use tollfree::job::{Job, Number, Reduction, Team};

use super::calls::{array, completing, handle, natural, status};
use crate::arguments::{self, free, given};
use crate::failure::{Result, refuse};

export!(tollfree_team_new, tollfree_team_free, tollfree_team_barrier, tollfree_team_broadcast);
export!(tollfree_team_reduce, tollfree_team_all_reduce, tollfree_team_gather, tollfree_team_all_to_all);

/// In the order of the header's constants, from 1.
const REDUCTIONS: [Reduction; 7] = {
    use Reduction::*;
    [Sum, Product, Min, Max, And, Or, Xor]
};
const TYPES: [Reduce; 7] =
    [reduce::<u8>, reduce::<i32>, reduce::<u32>, reduce::<i64>, reduce::<u64>, reduce::<f32>, reduce::<f64>];

/// Takes the root, unless it is an all-reduce, the values and the reduction.
type Reduce = unsafe fn(&Team, Option<c_int>, (*mut c_void, usize), c_int) -> Result<()>;

unsafe extern "C" fn tollfree_team_new(job: Option<&Job>, nodes: *const c_int, count: usize) -> *mut Team {
    handle(|| {
        let job = given(job, "job")?;
        if nodes.is_null() {
            return Ok(job.all());
        }
        let nodes = array(nodes, count, "nodes")?.iter().map(|&node| natural(node, "a node"));
        Ok(job.team(nodes.collect::<Result<Vec<usize>>>()?)?)
    })
}

extern "C" fn tollfree_team_free(team: Option<Box<Team>>) -> c_int {
    free(team, "team")
}

extern "C" fn tollfree_team_barrier(team: Option<&Team>) -> c_int {
    status(|| given(team, "team").and_then(|team| completing(|| team.barrier())))
}

/// Takes a collective's arguments. If they are wrong, the other nodes must not go on waiting for this one.
#[inline(always)]
fn checked<T>(team: &Team, arguments: impl FnOnce() -> Result<T>) -> Result<T> {
    arguments().inspect_err(|failure| tollfree_job::refuse_collective(team, &failure.text))
}

unsafe extern "C" fn tollfree_team_broadcast(
    team: Option<&Team>,
    root: c_int,
    buffer: *mut u8,
    length: usize,
) -> c_int {
    status(|| {
        let team = given(team, "team")?;
        let (root, buffer) = checked(team, || Ok((natural(root, "root")?, arguments::buffer(buffer, length)?)))?;
        completing(|| team.broadcast(root, buffer))
    })
}

unsafe fn reduce<T: Number>(
    team: &Team,
    root: Option<c_int>,
    (start, count): (*mut c_void, usize),
    reduction: c_int,
) -> Result<()> {
    let start = start.cast::<T>();
    let (root, values, how) = checked(team, || {
        if !start.is_aligned() {
            return refuse(EINVAL, "values is not aligned for its type");
        }
        let values =
            if array(start, count, "values")?.is_empty() { &mut [] } else { slice::from_raw_parts_mut(start, count) };
        Ok((
            root.map(|root| natural(root, "root")).transpose()?,
            values,
            constant(&REDUCTIONS, reduction, "reduction")?,
        ))
    })?;
    completing(|| match root {
        Some(root) => team.reduce(root, values, how),
        None => team.all_reduce(values, how),
    })
}

fn constant<T: Copy>(table: &[T], number: c_int, name: &str) -> Result<T> {
    let found = table.get((number as usize).wrapping_sub(1)).copied();
    found.map_or_else(|| refuse(EINVAL, format!("{name} is {number}, which is none of the header's")), Ok)
}

unsafe extern "C" fn tollfree_team_reduce(
    team: Option<&Team>,
    root: c_int,
    values: *mut c_void,
    count: usize,
    kind: c_int,
    reduction: c_int,
) -> c_int {
    status(|| {
        let team = given(team, "team")?;
        checked(team, || constant(&TYPES, kind, "type"))?(team, Some(root), (values, count), reduction)
    })
}

unsafe extern "C" fn tollfree_team_all_reduce(
    team: Option<&Team>,
    values: *mut c_void,
    count: usize,
    kind: c_int,
    reduction: c_int,
) -> c_int {
    status(|| {
        let team = given(team, "team")?;
        checked(team, || constant(&TYPES, kind, "type"))?(team, None, (values, count), reduction)
    })
}

unsafe fn apart<'a>(bytes: (*const u8, usize), buffer: (*mut u8, usize)) -> Result<(&'a [u8], &'a mut [u8])> {
    let [from, to] =
        [bytes, (buffer.0.cast_const(), buffer.1)].map(|(start, len)| start.addr()..start.addr().saturating_add(len));
    if from.start.max(to.start) < from.end.min(to.end) {
        return refuse(EINVAL, "buffer overlaps the bytes that are sent");
    }
    Ok((arguments::bytes(bytes.0, bytes.1)?, arguments::buffer(buffer.0, buffer.1)?))
}

unsafe extern "C" fn tollfree_team_gather(
    team: Option<&Team>,
    root: c_int,
    block: *const u8,
    length: usize,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    status(|| {
        let team = given(team, "team")?;
        let (root, (block, buffer)) =
            checked(team, || Ok((natural(root, "root")?, apart((block, length), (buffer, size))?)))?;
        completing(|| team.gather(root, block, buffer))
    })
}

unsafe extern "C" fn tollfree_team_all_to_all(
    team: Option<&Team>,
    blocks: *const u8,
    length: usize,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    status(|| {
        let team = given(team, "team")?;
        let (blocks, buffer) = checked(team, || apart((blocks, length), (buffer, size)))?;
        completing(|| team.all_to_all(blocks, buffer))
    })
}
