//! Child processes that never outlive their handle, nor this process.
#![expect(unsafe_code, reason = "sets up children between `fork` and `exec`, and reads their CPU clocks")]

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, os::fd::OwnedFd};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Pid, PidfdFlags, Signal};
use tempfile::NamedTempFile;

use super::{cpu, interrupt};

/// Every server used here takes this to mean "stop now, and take your children along".
const STOP: Signal = Signal::INT;

/// An outside program, and the Debian package that has it.
pub struct Program {
    pub name: &'static str,
    pub package: &'static str,
}

impl Program {
    /// Looks on `PATH`, then where Debian keeps servers.
    pub fn find(&self) -> Result<PathBuf> {
        let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        folders.push("/usr/sbin".into());
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        folders.extend(versions.map(|version| version.path().join("bin")));
        let found = folders.iter().map(|folder| folder.join(self.name)).find(|path| path.is_file());
        found.with_context(|| format!("{} is not installed (on Debian: apt install {})", self.name, self.package))
    }

    /// Fails unless this Python has the modules that its package brings.
    pub fn can_import(&self, modules: &str) -> Result<()> {
        let status = Command::new(self.find()?).args(["-c", &format!("import {modules}")]).output()?.status;
        ensure!(status.success(), "Python cannot import {modules} (on Debian: apt install {})", self.package);
        Ok(())
    }
}

pub struct Process {
    child: Child,
    pidfd: OwnedFd,
    name: String,
    log: NamedTempFile,
}

impl Process {
    /// Starts `command` on `cpus` (anywhere, if empty), and collects all that it prints.
    pub fn start(command: &mut Command, cpus: &[usize]) -> Result<Self> {
        let name = short_name(command);
        let log = NamedTempFile::new()?;
        command.stdin(Stdio::null()).stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        command.env("LC_ALL", "C").process_group(0);
        let cpus = cpus.to_vec();
        let prepare = move || {
            process::set_parent_process_death_signal(Some(STOP))?;
            cpu::confine(&cpus)
        };
        // SAFETY: `prepare` makes two system calls, and neither allocates nor locks.
        let child = unsafe { command.pre_exec(prepare) }.spawn().with_context(|| format!("cannot start `{name}`"))?;
        let pidfd = process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        Ok(Self { child, pidfd, name, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// User and system time so far, including that of threads which have ended.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only to the local that it is given.
        let is_read = unsafe {
            libc::clock_getcpuclockid(self.id() as _, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
        };
        ensure!(is_read, "cannot read the CPU time of `{}`", self.name);
        Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
    }

    /// Waits until a server has printed `banner`, which is given in lower case.
    pub fn ready(self, banner: &str) -> Result<Self> {
        interrupt::wait_until(&format!("`{}` to start", self.name), || {
            ensure!(!self.ends_within(Duration::ZERO), "`{}` ended early:\n{}", self.name, self.output()?);
            Ok(self.output()?.to_lowercase().contains(banner))
        })?;
        Ok(self)
    }

    /// Waits for a successful end, at most a minute longer than `expected`, and returns all that was printed.
    pub fn finish(mut self, expected: Duration) -> Result<String> {
        let deadline = Instant::now() + expected + Duration::from_secs(60);
        while !self.ends_within(interrupt::CHECK_INTERVAL) {
            interrupt::check()?;
            ensure!(Instant::now() < deadline, "`{}` hangs:\n{}", self.name, self.output()?);
        }
        let status = self.child.wait()?;
        ensure!(status.success(), "`{}` failed ({status}):\n{}", self.name, self.output()?);
        self.output()
    }

    /// Asks the process to stop.
    pub fn interrupt(&self) {
        // Fails only if it has ended already.
        let _ = process::pidfd_send_signal(&self.pidfd, STOP);
    }

    pub fn has_ended(&self) -> bool {
        self.ends_within(Duration::ZERO)
    }

    /// Waits for a process that has been killed, so that its id is no longer in use.
    pub fn reap(&mut self) -> Result<()> {
        Ok(self.child.wait().map(drop)?)
    }

    /// The last few lines that it printed.
    pub fn last_lines(&self) -> Result<String> {
        let output = self.output()?;
        Ok(output.rmatch_indices('\n').nth(11).map_or(&*output, |(place, _)| &output[place + 1..]).into())
    }

    fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).trim_end().to_owned())
    }

    fn ends_within(&self, time: Duration) -> bool {
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], time.try_into().ok().as_ref()) == Ok(1)
    }
}

/// The program's file name; for a launcher, that of the program after `--`.
fn short_name(command: &Command) -> String {
    let program = command.get_args().skip_while(|&word| word != "--").nth(1).unwrap_or(command.get_program());
    Path::new(program).file_name().unwrap_or(program).to_string_lossy().into_owned()
}

impl Drop for Process {
    fn drop(&mut self) {
        self.interrupt();
        if !self.ends_within(Duration::from_secs(5)) {
            // The leader is not reaped yet, so its group's id cannot have been reused.
            let _ = process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_process_is_gone() {
        let id = Process::start(Command::new("sleep").arg("30"), &[]).unwrap().id();
        assert!(!Path::new(&format!("/proc/{id}")).exists());
    }

    #[test]
    fn a_missing_program_names_its_package() {
        let error = Program { name: "no-such-program", package: "its-package" }.find().unwrap_err();
        assert!(error.to_string().contains("apt install its-package"));
        let error = Program { name: "false", package: "its-modules" }.can_import("any").unwrap_err();
        assert!(error.to_string().contains("apt install its-modules"));
    }
}
