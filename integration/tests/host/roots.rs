//! What is written to each kind of root filesystem, and what stays there.
