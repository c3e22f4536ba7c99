//! Restoring a container from a checkpoint.
