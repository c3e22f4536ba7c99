//! The hook-free spec, under Apptainer.
