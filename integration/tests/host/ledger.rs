//! The network ledger beside other links and broken IPAM plugins.
