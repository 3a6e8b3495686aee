//! The pages of the manual that have Rust samples, so that those run as doctests.

#[doc = include_str!("../../../docs/fibers.md")]
mod fibers {}

#[doc = include_str!("../../../docs/mapped-memory.md")]
mod mapped_memory {}

#[doc = include_str!("../../../docs/jobs.md")]
mod jobs {}

#[doc = include_str!("../../../docs/reference/runtime.md")]
mod runtime {}

#[doc = include_str!("../../../docs/reference/parallelism.md")]
mod parallelism {}

#[doc = include_str!("../../../docs/reference/memory.md")]
mod memory {}
