//! The container's root filesystem, as it is before the runtime has mounted anything in it.

#[derive(Clone, Copy, Debug)]
pub struct RootFacts {
    /// The caller can create files in it.
    pub is_writable: bool,
    /// It is the host's `/`, possibly through a bind mount.
    pub is_hosts_root: bool,
    /// An overlay filesystem is mounted at its path.
    pub is_overlay: bool,
    /// The runtime can create the driver's mount point in `/usr/lib`, and no symbolic link of the
    /// image would lead it elsewhere.
    pub has_plain_lib_dir: bool,
}
