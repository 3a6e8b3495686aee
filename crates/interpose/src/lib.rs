//! libc's entry points and the descriptor table.
