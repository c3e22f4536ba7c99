//! Tests of the installers on files in memory. They need neither root nor an engine.

mod engines;
mod host;
mod properties;
mod undo;
