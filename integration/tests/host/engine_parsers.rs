//! Installs, checked with each engine's own parser.
