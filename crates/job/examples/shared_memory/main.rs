//! A radix sort, an FFT and N-body steps on shared virtual memory. The same code runs on threads, for comparison.
//!
//! ```text
//! cargo run --release -p tollfree-job --example shared_memory -- sort|fft|n-body SIZE [NODES]
//! ```
//!
//! With `NODES`, the program starts that many on this host. Without, it takes those that a launcher has started.

#![allow(unsafe_code)] // Workers share memory through pointers.

mod fft;
mod n_body;
mod radix_sort;
pub(crate) mod workers;

use std::env;
use std::io::{Error, Result};
use std::process::Command;

use tollfree::job::Job;
use workers::Kernel;

pub(crate) const KERNELS: [Kernel; 3] = [radix_sort::KERNEL, fft::KERNEL, n_body::KERNEL];

fn main() -> Result<()> {
    let usage = || Error::other("usage: shared_memory sort|fft|n-body SIZE [NODES]");
    let arguments: Vec<_> = env::args().skip(1).collect();
    let kernel = KERNELS.iter().find(|kernel| arguments.first().is_some_and(|name| name == kernel.name));
    let number = |index: usize| arguments.get(index).map(|text| text.parse::<usize>().map_err(|_| usage())).transpose();
    let ((kernel, size), nodes) = (kernel.zip(number(1)?).ok_or_else(usage)?, number(2)?.unwrap_or(1));

    let job = Job::join()?;
    while job.node() == 0 && job.count() < nodes {
        job.spawn(Command::new(env::current_exe()?).args(&arguments))?;
    }
    job.wait_for(nodes)?;
    if let Some(run) = workers::on_nodes(kernel, size, &job.all())? {
        if run.answer != workers::on_threads(kernel, size, job.count())? || !(kernel.is_right)(&run.answer, size) {
            return Err(Error::other("the answer is wrong"));
        }
        println!(
            "{} nodes agree with as many threads: {:?}, {} faults, {} bytes",
            job.count(),
            run.time,
            run.faults,
            run.bytes
        );
    }
    job.leave();
    Ok(())
}
