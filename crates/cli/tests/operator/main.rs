//! The operator's commands, on real processes; and programs of fibers beside launched ones.

#[path = "../support/mod.rs"]
mod support;

mod advice;
mod ctl;
mod doctor_processes;
mod doctor_programs;
mod firewall;
mod groups;
mod host;
mod joined;
mod metrics;
mod patching;
mod recipes;
mod remedies;
mod scene;
mod stat;
mod survey;
mod switches;
mod tap;
mod top;
mod trace;
