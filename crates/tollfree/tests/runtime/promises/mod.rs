//! The six promises of batched calls, a file for each.

mod batches;
mod buffers;
mod descriptors;
mod failures;
mod fallback;
mod interruptions;
