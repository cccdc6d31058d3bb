//! Jobs whose ranks change: they shrink, grow, or take in replacements.

mod growing;
mod replacing;
mod shrinking;
#[path = "../support/mod.rs"]
mod support;
