//! What every suite shares: starting programs, alternating the sides of a row, judging and printing the result.

pub mod cpu;
mod interrupt;
pub mod network;
pub mod notes;
mod options;
pub mod plot;
mod process;
pub mod report;
mod row;
mod runner;
mod setup;
pub mod stats;
mod usage;
pub mod verdict;

pub use interrupt::{install as catch_interrupts, pause, wait_until};
pub use options::Options;
pub use process::{Process, Program};
pub use report::figure;
pub use row::{Proof, Row, Sample, Side, Target};
pub use runner::{Suite, run};
pub use setup::Setup;
pub use usage::Usage;
