//! A real one-node cluster on a simulated host: etcd, the API server, a scheduler and the kubelet.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::{fs, thread};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::containerd::{self, IMAGE};
use crate::host;
use crate::report::Report;
use crate::shell::{
    Outcome, SCRATCH, background, bind, built, command, link, run, scratch_dir, start_daemon,
    wait_until, write,
};

pub const NODE: &str = "node";
/// The file in which the kubelet lists the devices that it has allocated.
pub const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
const KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
/// The API server listens at its service's own address, so the cluster needs no proxy.
const SERVER: &str = "10.96.0.1";

/// The kubelet writes these sysctls, which no namespace isolates, so it gets private copies.
const SYSCTLS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];

/// Starts containerd from the configuration that is there, imports `image`, and starts the cluster.
pub fn start(image: &Path) -> Result<Child> {
    for program in fs::read_dir(host::tool("kubernetes/bin")?)?.flatten() {
        link(program.path(), Path::new("/usr/local/bin").join(program.file_name()))?;
    }
    let control_plane = thread::spawn(start_control_plane);
    let engine = containerd::start()?;
    containerd::import(image, IMAGE)?;
    control_plane.join().ok().context("a thread panicked")??;
    start_kubelet()?;
    wait_until("the first account is made", || {
        kubectl("get serviceaccount default").succeed().is_ok()
    })?;
    Ok(engine)
}

fn start_control_plane() -> Result<()> {
    let dir = Path::new("/etc/kubernetes");
    write(dir.join("tokens.csv"), "admin-token,admin,admin,system:masters\n")?;
    let certificate = format!(
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=cluster -addext subjectAltName=IP:{SERVER} -keyout key.pem -out cert.pem"
    );
    command(&format!("openssl {certificate}")).current_dir(dir).succeed()?;
    let cluster = json!({ "server": format!("https://{SERVER}"), "certificate-authority": dir.join("cert.pem") });
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "admin",
        "clusters": [{ "name": "cluster", "cluster": cluster }],
        "users": [{ "name": "admin", "user": { "token": "admin-token" } }],
        "contexts": [{ "name": "admin", "context": { "cluster": "cluster", "user": "admin" } }],
    });
    write(KUBECONFIG, kubeconfig.to_string())?;
    run(&format!("ip address add {SERVER}/32 dev lo"))?;

    background(&mut command(&format!(
        "etcd --data-dir {SCRATCH}/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379"
    )))?;
    let mut server = command(&format!(
        "kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 --advertise-address {SERVER} \
         --service-cluster-ip-range 10.96.0.0/24 --tls-cert-file cert.pem --tls-private-key-file key.pem \
         --token-auth-file tokens.csv --authorization-mode RBAC --allow-privileged \
         --service-account-issuer cluster --service-account-key-file cert.pem \
         --service-account-signing-key-file key.pem --kubelet-preferred-address-types InternalIP"
    ));
    start_daemon(server.current_dir(dir), || kubectl("get --raw /readyz").succeed().is_ok())?;
    let common = format!("--kubeconfig {KUBECONFIG} --leader-elect=false --secure-port 0");
    background(&mut command(&format!("kube-scheduler {common}")))?;
    let controllers =
        "daemonset,job,garbagecollector,serviceaccount,root-ca-cert-publisher,nodelifecycle";
    let manager = format!(
        "kube-controller-manager {common} --root-ca-file cert.pem --controllers {controllers} --flex-volume-plugin-dir {SCRATCH}/flex"
    );
    background(command(&manager).current_dir(dir)).map(drop)
}

fn start_kubelet() -> Result<()> {
    for name in SYSCTLS {
        let (real, private) =
            (Path::new("/proc/sys").join(name), scratch_dir("sysctl")?.join("value"));
        write(&private, fs::read(&real)?)?;
        bind(private, real)?;
    }
    write("/dev/kmsg", "")?;
    crate::shell::mount("tmpfs", "/var/lib/kubelet", "")?;
    run("mount --make-rshared /")?;
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "cgroupDriver": "cgroupfs", "cgroupsPerQOS": false, "enforceNodeAllocatable": [],
        "failCgroupV1": false, "failSwapOn": false, "oomScoreAdj": 0, "maxOpenFiles": 0,
        "makeIPTablesUtilChains": false, "localStorageCapacityIsolation": false,
        "evictionHard": { "memory.available": "1Mi" }, "imageGCHighThresholdPercent": 100,
        "resolvConf": "", "nodeStatusUpdateFrequency": "1s", "volumePluginDir": format!("{SCRATCH}/flex"),
    });
    write("/etc/kubernetes/kubelet.json", settings.to_string())?;
    let mut kubelet = command(&format!(
        "kubelet --config /etc/kubernetes/kubelet.json --kubeconfig {KUBECONFIG} --hostname-override {NODE} --node-ip 198.51.100.37"
    ));
    let is_ready = || {
        get(&format!("node {NODE}"))
            .is_ok_and(|node| node["status"].to_string().contains("KubeletReady"))
    };
    start_daemon(&mut kubelet, is_ready).map(drop)
}

/// Starts the stand-in device plugin outside any pod, and waits for its GPUs.
pub fn start_plugin(flags: &str) -> Result<()> {
    let mut plugin = Command::new(built("device-plugin")?);
    plugin
        .args(flags.split_whitespace())
        .env("LD_LIBRARY_PATH", host::driver::library_dir(Path::new("/")));
    start_daemon(&mut plugin, || offered_gpus() > 0).map(drop)
}

pub fn offered_gpus() -> usize {
    let node = get(&format!("node {NODE}")).unwrap_or_default();
    node["status"]["allocatable"]["nvidia.com/gpu"]
        .as_str()
        .and_then(|count| count.parse().ok())
        .unwrap_or(0)
}

pub fn kubectl(words: &str) -> Command {
    with_cluster(&format!("kubectl {words}"))
}

pub fn with_cluster(words: &str) -> Command {
    let mut command = command(words);
    command.env("KUBECONFIG", KUBECONFIG).env("HOME", SCRATCH);
    command
}

pub fn get(what: &str) -> Result<Value> {
    Ok(serde_json::from_str(&kubectl(&format!("get {what} --output json")).succeed()?)?)
}

pub fn apply(object: &Value) -> Result<()> {
    let file: PathBuf = scratch_dir("object")?.join("object.json");
    write(&file, object.to_string())?;
    kubectl("apply --filename").arg(file).succeed().map(drop)
}

/// Returns a container that reports what it got and then keeps running.
pub fn container(name: &str, gpus: u32) -> Value {
    json!({
        "name": name, "image": IMAGE, "imagePullPolicy": "Never",
        "command": ["sh", "-c", "probe; exec sleep 3600"],
        "resources": { "limits": { "nvidia.com/gpu": gpus } },
    })
}

pub struct Pod(pub Value);

impl Pod {
    /// Describes a pod of the RuntimeClass `gpushim` in the default namespace.
    pub fn new(name: &str, containers: &[Value]) -> Self {
        Self(json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": { "name": name, "namespace": "default", "annotations": {} },
            "spec": {
                "runtimeClassName": "gpushim", "nodeName": NODE, "containers": containers,
                "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": false,
            },
        }))
    }

    pub fn with(mut self, change: impl FnOnce(&mut Value)) -> Self {
        change(&mut self.0);
        self
    }

    pub fn annotate(self, key: &str, value: &str) -> Self {
        self.with(|pod| pod["metadata"]["annotations"][key] = value.into())
    }

    pub fn create(self) -> Result<Self> {
        apply(&self.0).map(|()| self)
    }

    /// Returns the arguments that name the pod to kubectl.
    pub fn name(&self) -> String {
        let [name, namespace] =
            ["name", "namespace"].map(|key| self.0["metadata"][key].as_str().unwrap_or_default());
        format!("pod/{name} --namespace {namespace}")
    }

    pub fn report(&self, container: &str) -> Result<Report> {
        let read =
            || kubectl(&format!("logs {} --container {container}", self.name())).succeed()?.parse();
        wait_until("the container reports", || read().is_ok()).with_context(|| self.describe())?;
        read()
    }

    /// Waits until one of the pod's events contains `reason`.
    pub fn await_event(&self, reason: &str) -> Result<()> {
        let events =
            || kubectl(&format!("events --for {}", self.name())).succeed().unwrap_or_default();
        wait_until(reason, || events().contains(reason)).with_context(|| self.describe())
    }

    pub fn delete(&self) -> Result<()> {
        kubectl(&format!("delete {}", self.name())).succeed().map(drop)
    }

    fn describe(&self) -> String {
        kubectl(&format!("events --for {}", self.name())).succeed().unwrap_or_default()
    }
}
