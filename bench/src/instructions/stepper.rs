//! Single-steps a child on x86-64, with its clocks held still.
//!
//! A stepped program is thousands of times slower, so each of its periodic checks would always be due. The stepper
//! therefore answers `rdtsc` and the vDSO's `clock_gettime` itself, with the time at which it attached.
#![expect(unsafe_code, reason = "`ptrace`, and reading the clocks that the child reads")]

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::{io, mem, ptr};

use anyhow::{Context, Result, bail, ensure};
use libc::user_regs_struct as Registers;

const RDTSC: [u8; 2] = [0x0f, 0x31];
const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// What one call did, from its first instruction to its return.
#[derive(Default)]
pub struct Call {
    /// The address of each instruction, in order. Those of the vDSO's `clock_gettime` are left out.
    pub instructions: Vec<u64>,
    /// Calls of the vDSO's `clock_gettime`.
    pub clock_reads: usize,
    pub system_calls: usize,
}

/// Kills the child when dropped, since its clocks cannot be put right again.
pub struct Stepper {
    pid: libc::pid_t,
    memory: File,
    registers: Registers,
    clock_gettime: u64,
    cycles: u64,
    /// The one reading of each clock, by its id.
    times: BTreeMap<libc::clockid_t, libc::timespec>,
}

impl Stepper {
    /// Stops a child that has one thread. `clock_gettime` is the address of that function in the child's vDSO.
    pub fn attach(pid: u32, clock_gettime: u64) -> Result<Self> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
        // SAFETY: all zeros is a valid set of registers.
        let registers = unsafe { mem::zeroed() };
        let mut stepper = Self { pid: pid as _, memory, registers, clock_gettime, cycles: 0, times: BTreeMap::new() };
        stepper.request(libc::PTRACE_SEIZE).context("cannot trace a child process")?;
        stepper.request(libc::PTRACE_INTERRUPT)?;
        stepper.wait()?;
        // SAFETY: each x86-64 processor has the instruction.
        stepper.cycles = unsafe { std::arch::x86_64::_rdtsc() };
        for clock in [libc::CLOCK_MONOTONIC_COARSE, libc::CLOCK_MONOTONIC] {
            stepper.time(clock)?;
        }
        Ok(stepper)
    }

    /// Runs the child to the next call of the function at `entry`, and through it.
    pub fn next_call(&mut self, entry: u64) -> Result<Call> {
        let mut before = Call::default();
        while self.registers.rip != entry {
            self.step(&mut before)?;
        }
        let (mut call, frame) = (Call::default(), self.registers.rsp);
        let return_address = u64::from_ne_bytes(self.peek(frame)?);
        while self.registers.rip != return_address || self.registers.rsp <= frame {
            self.step(&mut call)?;
        }
        Ok(call)
    }

    fn step(&mut self, call: &mut Call) -> Result<()> {
        ensure!(
            call.instructions.len() < 1_000_000,
            "the child is in a loop that does not end while time stands still"
        );
        let address = self.registers.rip;
        if address == self.clock_gettime {
            call.clock_reads += 1;
            return self.answer_clock_gettime();
        }
        // An instruction with a `rep` prefix stops after each repetition.
        if call.instructions.last() != Some(&address) {
            call.instructions.push(address);
        }
        let opcode = self.peek(address)?;
        if opcode == RDTSC {
            self.registers.rdx = self.cycles >> 32;
            self.registers.rax = self.cycles & u64::from(u32::MAX);
            self.registers.rip += RDTSC.len() as u64;
            return self.store_registers();
        }
        call.system_calls += usize::from(opcode == SYSCALL);
        self.request(libc::PTRACE_SINGLESTEP)?;
        self.wait()
    }

    fn answer_clock_gettime(&mut self) -> Result<()> {
        let time = self.time(self.registers.rdi as _)?;
        self.memory
            .write_all_at([time.tv_sec, time.tv_nsec].map(i64::to_ne_bytes).as_flattened(), self.registers.rsi)?;
        self.registers.rax = 0;
        self.registers.rip = u64::from_ne_bytes(self.peek(self.registers.rsp)?);
        self.registers.rsp += 8;
        self.store_registers()
    }

    fn time(&mut self, clock: libc::clockid_t) -> Result<libc::timespec> {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: writes only to `now`.
        ensure!(unsafe { libc::clock_gettime(clock, &mut now) } == 0, "cannot read clock {clock}");
        Ok(*self.times.entry(clock).or_insert(now))
    }

    fn peek<const SIZE: usize>(&self, address: u64) -> Result<[u8; SIZE]> {
        let mut bytes = [0; SIZE];
        self.memory.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    /// Waits for the child's next stop, and fetches its registers.
    fn wait(&mut self) -> Result<()> {
        let mut status = 0;
        // SAFETY: writes only to `status`.
        ensure!(unsafe { libc::waitpid(self.pid, &mut status, 0) } == self.pid, io::Error::last_os_error());
        if !libc::WIFSTOPPED(status) || libc::WSTOPSIG(status) != libc::SIGTRAP {
            bail!("the child ended or got a signal (status {status:#x})");
        }
        // SAFETY: the kernel writes one `user_regs_struct`.
        let status =
            unsafe { libc::ptrace(libc::PTRACE_GETREGS, self.pid, ptr::null_mut::<()>(), &raw mut self.registers) };
        ensure!(status == 0, io::Error::last_os_error());
        Ok(())
    }

    fn store_registers(&self) -> Result<()> {
        // SAFETY: the kernel reads one `user_regs_struct`.
        let status =
            unsafe { libc::ptrace(libc::PTRACE_SETREGS, self.pid, ptr::null_mut::<()>(), &raw const self.registers) };
        ensure!(status == 0, io::Error::last_os_error());
        Ok(())
    }

    fn request(&self, request: libc::c_uint) -> Result<()> {
        // SAFETY: with null pointers, no request can touch our memory.
        let status = unsafe { libc::ptrace(request, self.pid, ptr::null_mut::<()>(), ptr::null_mut::<()>()) };
        ensure!(status == 0, io::Error::last_os_error());
        Ok(())
    }
}

impl Drop for Stepper {
    fn drop(&mut self) {
        // This fails only if the child has ended, or was never attached.
        let _ = self.request(libc::PTRACE_KILL);
    }
}
