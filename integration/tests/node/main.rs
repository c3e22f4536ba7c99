//! Tests of the built programs. Each runs as root on a simulated node of its own.

mod bundles;
mod cdi;
mod ctl;
mod discovery;
mod docker;
mod driver;
mod exec;
mod gpus;
mod net;
mod passthrough;
mod rdma;
mod refusals;
mod support;
