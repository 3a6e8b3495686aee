//! A link that delays its packets: two TUN devices, and a thread for each direction that copies from one to the other.
#![expect(unsafe_code, reason = "an `ioctl`")]

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};

/// Each way.
const DELAY: Duration = Duration::from_millis(1);
/// How soon an idle thread sees that it is to end.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

/// It forwards until it is dropped.
pub struct Forwarder {
    /// Relaxed: it publishes nothing.
    has_ended: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Forwarder {
    /// Makes two devices with these names in this thread's network namespace.
    pub fn start(names: [&str; 2]) -> Result<Self> {
        let (near, far, has_ended) = (Arc::new(tun(names[0])?), Arc::new(tun(names[1])?), Arc::default());
        let start = |(from, to): (&Arc<File>, &Arc<File>)| {
            let (from, to, has_ended) = (from.clone(), to.clone(), Arc::clone(&has_ended));
            thread::spawn(move || forward(&from, &to, &has_ended))
        };
        Ok(Self { threads: [(&near, &far), (&far, &near)].map(start).into(), has_ended })
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.has_ended.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().expect("it does not panic"));
    }
}

fn tun(name: &str) -> Result<File> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let file = file.context("a link with delay needs /dev/net/tun")?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: (libc::IFF_TUN | libc::IFF_NO_PI) as _ },
    };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, letter)| *place = letter as _);
    // SAFETY: the kernel reads and writes one `ifreq`, which outlives the call.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) };
    ensure!(status == 0, "cannot make a TUN device: {}", io::Error::last_os_error());
    Ok(file)
}

fn forward(mut from: &File, mut to: &File, has_ended: &AtomicBool) {
    let (mut queue, mut packet) = (VecDeque::new(), [0; 2048]);
    while !has_ended.load(Relaxed) {
        while let Ok(size) = from.read(&mut packet) {
            queue.push_back((Instant::now() + DELAY, packet[..size].to_vec()));
        }
        let now = Instant::now();
        for (_, packet) in queue.drain(..queue.partition_point(|&(due, _)| due <= now)) {
            // A device that is down loses the packet.
            let _ = to.write(&packet);
        }
        let sleep = queue.front().map_or(LONGEST_SLEEP, |(due, _)| due.saturating_duration_since(Instant::now()));
        let _ = poll(&mut [PollFd::new(from, PollFlags::IN)], sleep.try_into().ok().as_ref());
    }
}
