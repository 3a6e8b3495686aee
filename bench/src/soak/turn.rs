//! Another process takes a turn on a client's connection: it reads once, while answers are arriving, and gives the
//! client what it got.
#![expect(unsafe_code, reason = "`fork`, and descriptors in messages")]

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::{env, ptr};

use anyhow::{Result, ensure};

use super::Role;

/// How the other process comes by the socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    Fork,
    /// As the standard input of a new program.
    Spawn,
    /// The same, and that program is not launched.
    SpawnUnlaunched,
    /// By `SCM_RIGHTS`.
    Message,
}

impl Turn {
    pub const ALL: [Self; 4] = [Self::Fork, Self::Spawn, Self::SpawnUnlaunched, Self::Message];

    /// The order under which a load takes such turns.
    pub fn order(self) -> String {
        format!("{self:?}")
    }

    /// At most `most` bytes, and none if the other process met an end or an error.
    pub fn take(self, socket: &TcpStream, most: usize) -> io::Result<Vec<u8>> {
        let mut command = match self {
            Self::Fork => return read_in_child(socket, most),
            Self::Spawn | Self::SpawnUnlaunched => Command::new("/bin/dd"),
            Self::Message => Command::new(env::current_exe()?),
        };
        if self == Self::Message {
            let (ours, theirs) = UnixStream::pair()?;
            command.args(Role::Receiver(most).arguments()).stdin(OwnedFd::from(theirs));
            let receiver = command.stdout(Stdio::piped()).spawn()?;
            // SAFETY: the message's buffers outlive the call.
            message(socket.as_raw_fd(), |message| unsafe { libc::sendmsg(ours.as_raw_fd(), message, 0) })?;
            return Ok(receiver.wait_with_output()?.stdout);
        }
        if self == Self::SpawnUnlaunched {
            command.env_clear();
        }
        command.args([&format!("bs={most}"), "count=1", "status=none"]).stderr(Stdio::inherit());
        Ok(command.stdin(OwnedFd::from(socket.try_clone()?)).output()?.stdout)
    }
}

fn read_in_child(mut socket: &TcpStream, most: usize) -> io::Result<Vec<u8>> {
    let ((mut ours, mut theirs), mut bytes) = (io::pipe()?, vec![0; most]);
    // SAFETY: the child only reads, writes and exits, which is safe although other threads were running.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let passed = socket.read(&mut bytes).and_then(|count| theirs.write_all(&bytes[..count]));
        // SAFETY: it ends the child, and runs none of the parent's handlers.
        unsafe { libc::_exit(passed.is_err().into()) };
    }
    if child < 0 {
        return Err(io::Error::last_os_error());
    }
    drop(theirs);
    bytes.clear();
    ours.read_to_end(&mut bytes)?;
    // SAFETY: no status is asked for.
    unsafe { libc::waitpid(child, ptr::null_mut(), 0) };
    Ok(bytes)
}

/// Sends or receives one byte and one descriptor by `call`, and returns the descriptor.
fn message(fd: RawFd, call: impl FnOnce(&mut libc::msghdr) -> isize) -> io::Result<RawFd> {
    #[repr(C)]
    struct Rights(libc::cmsghdr, RawFd);
    let cmsg_len = size_of::<libc::cmsghdr>() + size_of::<RawFd>();
    let mut rights = Rights(libc::cmsghdr { cmsg_len, cmsg_level: libc::SOL_SOCKET, cmsg_type: libc::SCM_RIGHTS }, fd);
    let mut byte = 0_u8;
    let mut part = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let mut message = libc::msghdr {
        msg_name: ptr::null_mut(),
        msg_namelen: 0,
        msg_iov: &raw mut part,
        msg_iovlen: 1,
        msg_control: (&raw mut rights).cast(),
        msg_controllen: size_of::<Rights>(),
        msg_flags: 0,
    };
    if call(&mut message) == 1 { Ok(rights.1) } else { Err(io::Error::last_os_error()) }
}

/// The other side of `Turn::Message`.
pub fn receive(most: usize) -> Result<()> {
    // SAFETY: the message's buffers outlive the call.
    let fd = message(-1, |message| unsafe { libc::recvmsg(libc::STDIN_FILENO, message, 0) })?;
    ensure!(fd >= 0, "no socket came");
    // SAFETY: the descriptor has just come, and has no other owner.
    let (mut socket, mut bytes) = (unsafe { TcpStream::from_raw_fd(fd) }, vec![0; most]);
    let count = socket.read(&mut bytes)?;
    Ok(io::stdout().write_all(&bytes[..count])?)
}
