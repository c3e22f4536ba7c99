//! The devices, variables and limits that a process has. `probe` prints them inside a container.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::{self, OpenOptions};
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use libloading::Library;
use nix::ifaddrs::getifaddrs;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statvfs::statvfs;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize)]
pub struct Report {
    /// The UUIDs that CUDA would compute on, or `None` if `libcuda.so.1` does not load.
    pub cuda: Option<Vec<String>>,
    /// The major version of the `libcuda.so.1` that loads.
    pub cuda_driver: Option<i32>,
    /// The device nodes in `/dev/dri`, and `/dev/kfd`, that the process may open.
    pub drm: Vec<String>,
    /// The GPU and RDMA device nodes that the device cgroup lets the process open.
    pub open: Vec<String>,
    /// The GPU and RDMA device nodes that exist and give `EPERM`.
    pub denied: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub memlock: u64,
    pub shm_bytes: u64,
    /// IPv4 addresses, by interface.
    pub interfaces: BTreeMap<String, String>,
}

impl FromStr for Report {
    type Err = Error;

    /// Reads the report from the last line of a container's output.
    fn from_str(output: &str) -> Result<Self> {
        serde_json::from_str(output.lines().last().unwrap_or_default())
            .with_context(|| format!("no report in {output:?}"))
    }
}

impl Report {
    pub fn gather() -> Result<Self> {
        let (denied, open) = try_nodes(&["/dev/nvidia", "/dev/infiniband/", "/dev/gdrdrv"]);
        let addresses = getifaddrs()?.filter_map(|entry| {
            let (address, mask) =
                (entry.address?.as_sockaddr_in()?.ip(), entry.netmask?.as_sockaddr_in()?.ip());
            Some((entry.interface_name, format!("{address}/{}", mask.to_bits().count_ones())))
        });
        Ok(Self {
            cuda: cuda_gpus().ok(),
            cuda_driver: cuda_driver().ok(),
            drm: try_nodes(&["/dev/dri/", "/dev/kfd"]).1,
            open,
            denied,
            env: std::env::vars().collect(),
            memlock: getrlimit(Resource::RLIMIT_MEMLOCK)?.0,
            shm_bytes: statvfs("/dev/shm").map_or(0, |shm| shm.blocks() * shm.fragment_size()),
            interfaces: addresses.filter(|(name, _)| name != "lo").collect(),
        })
    }

    /// Returns the minors of the GPU device nodes that the process may open.
    pub fn gpu_minors(&self) -> Vec<u64> {
        self.open.iter().filter_map(|path| path.strip_prefix("/dev/nvidia")?.parse().ok()).collect()
    }

    /// Returns the names in `/dev/infiniband` that the process may open.
    pub fn rdma_nodes(&self) -> Vec<&str> {
        self.open.iter().filter_map(|path| path.strip_prefix("/dev/infiniband/")).collect()
    }

    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str)
    }
}

/// Opens each device node whose path has one of `prefixes`. Returns the denied, then the allowed.
fn try_nodes(prefixes: &[&str]) -> (Vec<String>, Vec<String>) {
    let dirs = ["", "/dri", "/infiniband", "/nvidia-caps", "/nvidia-caps-imex-channels"];
    let entries =
        dirs.iter().flat_map(|dir| fs::read_dir(format!("/dev{dir}"))).flatten().flatten();
    let paths = entries.map(|entry| entry.path()).filter(|path| !path.is_dir());
    let mut nodes: Vec<String> = paths.map(|path| path.display().to_string()).collect();
    nodes.retain(|path| prefixes.iter().any(|prefix| path.starts_with(prefix)));
    nodes.sort();
    nodes.into_iter().partition(|path| {
        let opened = OpenOptions::new().read(true).write(!path.contains("nvidia-caps/")).open(path);
        opened.is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
    })
}

fn cuda_driver() -> Result<c_int> {
    let mut version = 0;
    // SAFETY: the signature is that of cuda.h.
    unsafe {
        let cuda = Library::new("libcuda.so.1")?;
        cuda.get::<extern "C" fn(&mut c_int) -> c_int>(b"cuDriverGetVersion")?(&mut version);
    }
    Ok(version)
}

fn cuda_gpus() -> Result<Vec<String>> {
    // SAFETY: the signatures are those of cuda.h, and the buffer has the 16 bytes of a UUID.
    unsafe {
        let cuda = Library::new("libcuda.so.1")?;
        let init = cuda.get::<extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
        let get_uuid =
            cuda.get::<extern "C" fn(&mut [u8; 16], c_int) -> c_int>(b"cuDeviceGetUuid")?;
        let started = init(0) == 0;
        let uuid_of = |ordinal| {
            let mut uuid = [0; 16];
            (started && get_uuid(&mut uuid, ordinal) == 0)
                .then(|| uuid_text(u128::from_be_bytes(uuid)))
        };
        Ok((0..).map_while(uuid_of).collect())
    }
}

pub fn uuid_text(uuid: u128) -> String {
    let hex = format!("{uuid:032x}");
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// Returns the driver's version, and the model and UUID of each GPU that NVML shows.
pub fn nvml_gpus() -> Result<(String, Vec<(String, String)>)> {
    type Handle = *mut c_void;
    let text = |fill: &dyn Fn(*mut c_char, c_uint) -> c_int| {
        let mut buffer = [0u8; 96];
        ensure!(fill(buffer.as_mut_ptr().cast(), 96) == 0, "an NVML call failed");
        Ok(CStr::from_bytes_until_nul(&buffer)?.to_string_lossy().into_owned())
    };
    // SAFETY: the signatures are those of nvml.h, and each buffer has the size that is passed.
    unsafe {
        let nvml = Library::new("libnvidia-ml.so.1")?;
        ensure!(
            nvml.get::<extern "C" fn() -> c_int>(b"nvmlInit_v2")?() == 0,
            "NVML does not start"
        );
        let version =
            nvml.get::<extern "C" fn(*mut c_char, c_uint) -> c_int>(b"nvmlSystemGetDriverVersion")?;
        let by_index = nvml
            .get::<extern "C" fn(c_uint, &mut Handle) -> c_int>(b"nvmlDeviceGetHandleByIndex_v2")?;
        let property = |name: &[u8], gpu| {
            let get = nvml.get::<extern "C" fn(Handle, *mut c_char, c_uint) -> c_int>(name)?;
            text(&|buffer, size| get(gpu, buffer, size))
        };
        let (mut gpus, mut gpu) = (Vec::new(), std::ptr::null_mut());
        while by_index(gpus.len() as c_uint, &mut gpu) == 0 {
            gpus.push((property(b"nvmlDeviceGetName", gpu)?, property(b"nvmlDeviceGetUUID", gpu)?));
        }
        Ok((text(&|buffer, size| version(buffer, size))?, gpus))
    }
}
