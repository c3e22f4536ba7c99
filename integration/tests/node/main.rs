//! Tests of the built programs. Each runs as root on a simulated node of its own.

mod amd;
mod bundles;
mod cdi;
mod clouds;
mod compat;
mod ctl;
mod discovery;
mod docker;
mod driver;
mod exec;
mod generate;
mod gpus;
mod images;
mod leaks;
mod mig;
mod mps;
mod net;
mod passthrough;
mod rails;
mod rdma;
mod refusals;
mod support;
mod variables;
mod verbs;
