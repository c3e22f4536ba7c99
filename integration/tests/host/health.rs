//! Facts about the GPUs that change after discovery.
