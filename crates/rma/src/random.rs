//! Numbers that peers must not guess.

/// A number that no peer can guess from those that it has seen.
pub fn secret() -> u64 {
    // Each state has new keys for its hash.
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}
