//! Several containers that start from one bundle.
