//! The `TOLLFREE_*` variables.
