//! Shared regions, the byte ring and the waiting policy.
