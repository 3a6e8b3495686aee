//! The functions of `include/tollfree_job.h`.

mod calls;
mod fan_out;
mod membership;
mod messages;
mod space;
mod team;
mod update;
