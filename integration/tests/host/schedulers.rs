//! Jobs under PBS, LSF, Grid Engine and HTCondor.
