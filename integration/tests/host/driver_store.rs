//! The host's stored copy of the driver.
