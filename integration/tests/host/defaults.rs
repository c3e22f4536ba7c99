//! `auto` and `[defaults]`.
