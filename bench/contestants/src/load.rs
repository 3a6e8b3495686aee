//! The load on an echo server: each connection keeps one request in flight, and every reply is checked.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

const REQUEST: usize = 64;

/// Returns the server's CPU time for each request in microseconds, and the requests in a second.
pub fn measure(time: Duration, port: u16, connections: usize, server: usize) -> Result<Vec<f64>> {
    let set = epoll::create(CreateFlags::CLOEXEC)?;
    let mut streams = Vec::new();
    for number in 0..connections {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        // So that the server has accepted every connection before the load begins.
        stream.write_all(&[0])?;
        stream.read_exact(&mut [0])?;
        epoll::add(&set, &stream, EventData::new_u64(number as u64), EventFlags::IN | EventFlags::ET)?;
        streams.push((stream, number as u8, 0u64));
    }
    streams.iter_mut().try_for_each(|(stream, mark, _)| stream.write_all(&[*mark; REQUEST]))?;
    let mut events = Vec::with_capacity(connections);
    let mut run = |time| {
        streams.iter_mut().for_each(|(_, _, replies)| *replies = 0);
        let (start, cpu_before) = (Instant::now(), cpu_time(server)?);
        while start.elapsed() < time {
            epoll::wait(&set, spare_capacity(&mut events), None)?;
            for event in events.drain(..) {
                let ((stream, mark, replies), mut reply) = (&mut streams[event.data.u64() as usize], [0; REQUEST]);
                stream.read_exact(&mut reply)?;
                ensure!(reply == [*mark; REQUEST], "a wrong reply");
                (*mark, *replies) = (mark.wrapping_add(1), *replies + 1);
                stream.write_all(&[*mark; REQUEST])?;
            }
        }
        let (cpu, elapsed) = (cpu_time(server)? - cpu_before, start.elapsed());
        let replies = streams.iter().map(|(_, _, replies)| *replies);
        let (total, least) = (replies.clone().sum::<u64>() as f64, replies.min());
        anyhow::Ok((vec![cpu.as_secs_f64() * 1e6 / total, total / elapsed.as_secs_f64()], least))
    };
    run(time / 4)?;
    let (figures, least) = run(time)?;
    ensure!(least > Some(0), "a connection was never served");
    Ok(figures)
}

/// All that a process's threads have used, in the kernel and out of it.
fn cpu_time(process: usize) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is given.
    let read = unsafe {
        libc::clock_getcpuclockid(process.try_into()?, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(read, "cannot read the server's CPU time");
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
