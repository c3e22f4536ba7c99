//! Installs, checked with each engine's own parser. Each piece of advice is followed to an install.

mod containerd;
mod docker;
mod others;
mod steps;
