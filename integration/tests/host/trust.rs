//! Directories that other users can write.
