//! Commands for a container whose state is lost or elsewhere.
