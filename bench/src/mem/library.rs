//! The work done through `tollfree`'s public API.
#![expect(unsafe_code, reason = "uses a region's bytes in place, and runs fibers")]

use std::hint::black_box;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use anyhow::{Result, anyhow, ensure};
use tollfree::Group;
use tollfree::mem::{Access, Import, Region};
use tollfree::rpc::{Client, Extent, Server};

use super::{Contender, Trial, pair};
use crate::harness::cpu;

/// The longest message that a call carries itself.
const INLINE: usize = 255 << 10;

/// A region that the peer sends to, the peer's, and a message for it.
struct End {
    own: Region,
    peer: Import,
    message: &'static mut [u8],
}

impl End {
    fn new(socket: &UnixStream, size: usize) -> Result<Self> {
        let own = Region::new(size, Access::ReadWrite)?;
        own.export_over(socket)?;
        Ok(Self { own, peer: Import::receive(socket)?, message: pair::buffer(size)? })
    }

    /// As in the bare ping-pong, the last word of a message is its number, and is sent last.
    #[inline(always)]
    fn put(&self, number: u64) -> Result<()> {
        let body = self.message.len() - 8;
        if body > 0 {
            self.peer.send(0, &self.message[..body])?;
        }
        Ok(self.peer.send(body, &number.to_le_bytes())?)
    }

    #[inline(always)]
    fn poll_for(&self, number: u64) -> Result<()> {
        while self.own.load(self.message.len() - 8)? != number {}
        Ok(())
    }
}

pub fn send(trial: Trial) -> Result<f64> {
    let near = |socket| {
        let end = End::new(&socket, trial.size)?;
        trial.time(|number| end.put(number).and_then(|()| end.poll_for(number)))
    };
    pair::run(trial, near, |socket| {
        let end = End::new(&socket, trial.size)?;
        (1..).try_for_each(|number| end.poll_for(number).and_then(|()| end.put(number)))
    })
}

pub fn notify(trial: Trial) -> Result<f64> {
    let take = |end: &End, number| {
        // The bare wake-up looks at the message's last word too.
        ensure!(end.own.wait()?.word() == number && end.own.load(trial.size - 8)? != 0, "the wrong notification");
        Ok(())
    };
    let near = |socket| {
        let end = End::new(&socket, trial.size)?;
        trial.time(|number| {
            end.peer.notify(0, end.message, number)?;
            take(&end, number)
        })
    };
    pair::run(trial, near, |socket| {
        let end = End::new(&socket, trial.size)?;
        (1..).try_for_each(|number| take(&end, number).and_then(|()| Ok(end.peer.notify(0, end.message, number)?)))
    })
}

pub fn bulk(trial: Trial) -> Result<f64> {
    cpu::confine(&trial.cpus[..1])?;
    let (region, (near, far)) = (Region::new(trial.size, Access::ReadWrite)?, UnixStream::pair()?);
    region.export_over(near)?;
    let (import, buffer) = (Import::receive(far)?, pair::buffer(trial.size)?);
    import.send(0, buffer)?;
    if trial.contender == Contender::BulkSend {
        trial.time(|_| Ok(import.send(0, black_box(buffer))?))
    } else {
        trial.time(|_| Ok(import.fetch(0, black_box(buffer))?))
    }
}

/// The receiver asks for a message, and has it put in its place. It polls, as the sender does for the next request.
pub fn deliver(trial: Trial, redirects: bool, reads: bool) -> Result<f64> {
    let size = trial.size;
    let near = |socket: UnixStream| {
        let (end, destination) = (End::new(&socket, size)?, Region::new(size, Access::ReadWrite)?);
        destination.export_over(&socket)?;
        (&socket).read_exact(&mut [0])?;
        // Without redirection, the place can be ordinary memory.
        let private = pair::buffer(size)?;
        trial.time(|number| {
            let redirect = redirects.then(|| end.own.redirect(0..size, &destination, 0)).transpose()?;
            end.peer.send(size - 8, &number.to_le_bytes())?;
            while end.own.poll()?.is_none() {}
            let message = if let Some(mut redirect) = redirect {
                ensure!(redirect.gather(0..size)? == (0..size), "the message was not redirected");
                // SAFETY: the sender is trusted, and idle until the next request.
                unsafe { std::slice::from_raw_parts(destination.as_ptr(), size) }
            } else {
                end.own.read(0, private)?;
                &*private
            };
            if reads {
                black_box(message.iter().step_by(64).fold(0_u8, |sum, &byte| sum.wrapping_add(byte)));
            }
            ensure!(message[..8] == number.to_le_bytes(), "the wrong message");
            Ok(())
        })
    };
    pair::run(trial, near, |mut socket| {
        let (end, _destination) = (End::new(&socket, size)?, Import::receive(&socket)?);
        socket.write_all(&[0])?;
        (1..).try_for_each(|number| {
            end.poll_for(number)?;
            end.message[..8].copy_from_slice(&number.to_le_bytes());
            Ok(end.peer.notify(0, end.message, number)?)
        })
    })
}

#[inline]
fn echo(client: &Client, message: &mut [u8], number: u64) -> Result<()> {
    message[..8].copy_from_slice(&number.to_le_bytes());
    ensure!(client.call(message)?[..8] == message[..8], "the wrong reply");
    Ok(())
}

fn call_from_fibers(trial: Trial, name: &str, count: usize) -> Result<f64> {
    let client = Rc::new(Client::connect(name)?);
    let spawn = |_| {
        let (client, mut message) = (client.clone(), vec![1; trial.size]);
        tollfree::spawn(move || trial.time(|number| echo(&client, &mut message, number)))
    };
    let fibers = (0..count).map(spawn).collect::<std::io::Result<Vec<_>>>()?;
    let rates = fibers.into_iter().map(|fiber| Ok(1.0 / fiber.join().map_err(|_| anyhow!("a fiber panicked"))??));
    Ok(1.0 / rates.sum::<Result<f64>>()?)
}

/// An echo. What a call cannot carry stays in the client's region, and the server copies it out and back.
pub fn rpc(trial: Trial) -> Result<f64> {
    let (name, size) = (&format!("bench-{}", std::process::id()), trial.size);
    let near = |mut socket: UnixStream| {
        socket.read_exact(&mut [0])?;
        if let Contender::Fibers(count) = trial.contender {
            // SAFETY: no thread-local refers to a fiber's stack.
            return unsafe { Group::new().run(|_| call_from_fibers(trial, name, count)) }?.remove(0);
        }
        let (client, message) = (Client::connect(name)?, pair::buffer(size)?);
        if size <= INLINE {
            return trial.time(|number| echo(&client, message, number));
        }
        let region = Region::new(size, Access::ReadWrite)?;
        region.export(name)?;
        let extent = Extent::new(&region, 0..size)?;
        trial.time(|_| {
            region.write(0, message)?;
            client.call_value::<_, ()>(&extent)?;
            Ok(region.read(0, message)?)
        })
    };
    pair::run(trial, near, |mut socket| {
        let (server, message) = (Server::bind(name)?, pair::buffer(size)?);
        socket.write_all(&[0])?;
        loop {
            let request = server.receive()?;
            if size <= INLINE {
                message.copy_from_slice(request.bytes());
                request.reply(message)?;
            } else {
                let argument = request.open(&request.value()?)?;
                argument.fetch(0, message)?;
                argument.send(0, message)?;
                request.reply_value(&())?;
            }
        }
    })
}
