//! Tagged messages.

use std::ffi::c_int;
use std::ptr;

use tollfree::job::{Envelope, Job, Pending};

use super::calls::{answer, completing, handle, natural, polling, status, waiting};
use crate::arguments::{self, Out, free, given, store_result};
use crate::failure::Result;
use crate::import::Lent;

export!(tollfree_job_send, tollfree_job_receive, tollfree_job_probe, tollfree_job_try_probe);
export!(tollfree_job_start_send, tollfree_job_start_receive);
export!(tollfree_pending_wait, tollfree_pending_poll, tollfree_pending_cancel, tollfree_pending_free);

const ANY: i64 = -1;

/// `tollfree_envelope`.
#[repr(C)]
struct CEnvelope {
    node: c_int,
    tag: i64,
    length: usize,
}

#[inline(always)]
unsafe fn store(place: Out<CEnvelope>, Envelope { node, tag, len, .. }: Envelope) {
    store_result(place, CEnvelope { node: node as c_int, tag: tag.cast_signed(), length: len });
}

#[inline(always)]
fn source(job: Option<&Job>, from: c_int, tag: i64) -> Result<(&Job, Option<usize>, Option<u64>)> {
    let from = (i64::from(from) != ANY).then(|| natural(from, "from")).transpose();
    Ok((given(job, "job")?, from?, (tag != ANY).then(|| natural(tag, "tag")).transpose()?))
}

#[inline(always)]
fn destination(job: Option<&Job>, to: c_int, tag: i64) -> Result<(&Job, usize, u64)> {
    Ok((given(job, "job")?, natural(to, "to")?, natural(tag, "tag")?))
}

unsafe extern "C" fn tollfree_job_send(
    job: Option<&Job>,
    to: c_int,
    tag: i64,
    bytes: *const u8,
    length: usize,
) -> c_int {
    status(|| {
        let ((job, to, tag), bytes) = (destination(job, to, tag)?, arguments::bytes(bytes, length)?);
        completing(|| job.send(to, tag, bytes))
    })
}

unsafe extern "C" fn tollfree_job_receive(
    job: Option<&Job>,
    from: c_int,
    tag: i64,
    buffer: *mut u8,
    length: usize,
    envelope: Out<CEnvelope>,
) -> c_int {
    status(|| {
        let ((job, from, tag), buffer) = (source(job, from, tag)?, arguments::buffer(buffer, length)?);
        waiting(|| job.receive(from, tag, buffer)).map(|found| store(envelope, found))
    })
}

unsafe extern "C" fn tollfree_job_probe(job: Option<&Job>, from: c_int, tag: i64, envelope: Out<CEnvelope>) -> c_int {
    status(|| {
        source(job, from, tag)
            .and_then(|(job, from, tag)| waiting(|| job.probe(from, tag)))
            .map(|it| store(envelope, it))
    })
}

unsafe extern "C" fn tollfree_job_try_probe(
    job: Option<&Job>,
    from: c_int,
    tag: i64,
    envelope: Out<CEnvelope>,
) -> c_int {
    status(|| {
        source(job, from, tag)
            .and_then(|(job, from, tag)| polling(|| job.try_probe(from, tag)))
            .map(|it| store(envelope, it))
    })
}

unsafe extern "C" fn tollfree_job_start_send(
    job: Option<&Job>,
    to: c_int,
    tag: i64,
    bytes: *const u8,
    length: usize,
) -> *mut Pending<Lent> {
    handle(|| {
        let (job, to, tag) = destination(job, to, tag)?;
        Ok(job.start_send(to, tag, Lent(ptr::from_ref(arguments::bytes(bytes, length)?).cast_mut())))
    })
}

unsafe extern "C" fn tollfree_job_start_receive(
    job: Option<&Job>,
    from: c_int,
    tag: i64,
    buffer: *mut u8,
    length: usize,
) -> *mut Pending<Lent> {
    handle(|| {
        let (job, from, tag) = source(job, from, tag)?;
        Ok(job.start_receive(from, tag, Lent(arguments::buffer(buffer, length)?)))
    })
}

unsafe extern "C" fn tollfree_pending_wait(pending: Option<&mut Pending<Lent>>, envelope: Out<CEnvelope>) -> c_int {
    status(|| given(pending, "pending").and_then(|pending| waiting(|| pending.wait())).map(|it| store(envelope, it)))
}

unsafe extern "C" fn tollfree_pending_poll(pending: Option<&mut Pending<Lent>>, envelope: Out<CEnvelope>) -> c_int {
    status(|| {
        let pending = given(pending, "pending")?;
        polling(|| pending.is_done().then(|| pending.wait()).transpose()).map(|found| store(envelope, found))
    })
}

unsafe extern "C" fn tollfree_pending_cancel(pending: Option<&mut Pending<Lent>>, envelope: Out<CEnvelope>) -> c_int {
    answer(|| Ok(c_int::from(given(pending, "pending")?.cancel().map(|found| store(envelope, found)).is_some())))
}

extern "C" fn tollfree_pending_free(pending: Option<Box<Pending<Lent>>>) -> c_int {
    free(pending, "pending")
}
