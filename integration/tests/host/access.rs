//! Containers keep the access to their device nodes.
