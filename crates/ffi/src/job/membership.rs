//! Joining a job, its names, and the nodes that it starts.

use std::ffi::{OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use libc::{ENOTSUP, ERANGE};
use tollfree::job::{Event, Job, Spawned};
use tollfree::mem::{Departure, Import};

use super::calls::{answer, completing, counter, handle, natural, polling, status, waiting};
use crate::arguments::{self, Out, c_string, free, given, store_result, text};
use crate::failure::{Result, refuse};

export!(tollfree_job_join, tollfree_job_leave, tollfree_job_node, tollfree_job_count, tollfree_job_wait_for);
export!(tollfree_job_wait_event, tollfree_job_poll_event, tollfree_job_name, tollfree_job_address, tollfree_job_open);
export!(tollfree_import_open_waiting, tollfree_job_traffic, tollfree_job_spawn);
export!(tollfree_spawned_node, tollfree_spawned_kill, tollfree_spawned_wait, tollfree_spawned_free);

const JOINED: c_int = 1;
const LEFT: c_int = 2;
const DIED: c_int = 3;

type Words = *const *const c_char;

extern "C" fn tollfree_job_join() -> *mut Job {
    handle(|| completing(Job::join))
}

extern "C" fn tollfree_job_leave(job: Option<Box<Job>>) -> c_int {
    status(|| given(job, "job").map(|job| job.leave()))
}

extern "C" fn tollfree_job_node(job: Option<&Job>) -> c_int {
    answer(|| Ok(given(job, "job")?.node() as c_int))
}

extern "C" fn tollfree_job_count(job: Option<&Job>) -> c_int {
    answer(|| Ok(given(job, "job")?.count() as c_int))
}

extern "C" fn tollfree_job_wait_for(job: Option<&Job>, count: c_int) -> c_int {
    status(|| {
        given(job, "job").and_then(|job| natural(count, "count").and_then(|count| waiting(|| job.wait_for(count))))
    })
}

unsafe fn report(event: Event, place: Out<c_int>) -> Result<c_int> {
    let (node, kind) = match event {
        Event::Joined(node) => (node, JOINED),
        Event::Left(node, Departure::Closed) => (node, LEFT),
        Event::Left(node, _) => (node, DIED),
        _ => return refuse(ENOTSUP, format!("C has no form of {event:?}")),
    };
    store_result(place, node as c_int);
    Ok(kind)
}

unsafe extern "C" fn tollfree_job_wait_event(job: Option<&Job>, node: Out<c_int>) -> c_int {
    answer(|| given(job, "job").and_then(|job| report(waiting(|| job.wait_event())?, node)))
}

unsafe extern "C" fn tollfree_job_poll_event(job: Option<&Job>, node: Out<c_int>) -> c_int {
    answer(|| given(job, "job").and_then(|job| report(polling(|| job.poll_event())?, node)))
}

unsafe fn store_text(text: String, buffer: *mut u8, size: usize) -> Result<()> {
    let Some(room) = arguments::buffer(buffer, size)?.get_mut(..=text.len()) else {
        return refuse(ERANGE, format!("size is {size}, and the text takes {}", text.len() + 1));
    };
    room.copy_from_slice((text + "\0").as_bytes());
    Ok(())
}

unsafe extern "C" fn tollfree_job_name(job: Option<&Job>, name: *const c_char, buffer: *mut u8, size: usize) -> c_int {
    status(|| store_text(given(job, "job")?.name(text(name, "name")?), buffer, size))
}

unsafe extern "C" fn tollfree_job_address(
    job: Option<&Job>,
    node: c_int,
    name: *const c_char,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    status(|| store_text(given(job, "job")?.address(natural(node, "node")?, text(name, "name")?)?, buffer, size))
}

unsafe extern "C" fn tollfree_job_open(job: Option<&Job>, node: c_int, name: *const c_char) -> *mut Import {
    handle(|| {
        let (job, node, name) = (given(job, "job")?, natural(node, "node")?, text(name, "name")?);
        waiting(|| job.open(node, name))
    })
}

unsafe extern "C" fn tollfree_import_open_waiting(address: *const c_char) -> *mut Import {
    handle(|| text(address, "address").and_then(|address| waiting(|| Import::open_waiting(address))))
}

unsafe extern "C" fn tollfree_job_traffic(job: Option<&Job>, key: *const c_char) -> i64 {
    answer(|| {
        let sent = given(job, "job")?.traffic();
        counter(key, &[("messages", sent.messages), ("bytes", sent.bytes), ("copied_bytes", sent.copied_bytes)])
    })
}

unsafe fn command(words: Words, name: &str) -> Result<Command> {
    let word = |index| c_string(*words.add(index), name).map(|word| OsStr::from_bytes(word.to_bytes()));
    let mut command = Command::new(given(words.as_ref(), name).and_then(|_| word(0))?);
    command.args((1..).map_while(|index| word(index).ok()));
    Ok(command)
}

unsafe extern "C" fn tollfree_job_spawn(job: Option<&Job>, login: Words, argv: Words) -> *mut Spawned {
    handle(|| {
        let (job, mut program) = (given(job, "job")?, command(argv, "argv")?);
        match login.as_ref().map(|_| command(login, "login")).transpose()? {
            Some(login) => completing(|| job.spawn_over(login, &program)),
            None => completing(|| job.spawn(&mut program)),
        }
    })
}

extern "C" fn tollfree_spawned_node(spawned: Option<&Spawned>) -> c_int {
    answer(|| Ok(given(spawned, "spawned")?.node() as c_int))
}

extern "C" fn tollfree_spawned_kill(spawned: Option<&mut Spawned>) -> c_int {
    status(|| Ok(given(spawned, "spawned")?.kill()?))
}

extern "C" fn tollfree_spawned_wait(spawned: Option<&mut Spawned>) -> c_int {
    answer(|| Ok(given(spawned, "spawned")?.wait()?.into_raw()))
}

extern "C" fn tollfree_spawned_free(spawned: Option<Box<Spawned>>) -> c_int {
    free(spawned, "spawned")
}
