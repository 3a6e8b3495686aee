//! The operator's commands, on real processes.

#[path = "../support/mod.rs"]
mod support;

mod ctl;
mod doctor_processes;
mod doctor_programs;
mod groups;
mod scene;
mod stat;
mod top;
mod trace;
