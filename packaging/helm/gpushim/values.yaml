# Build this image from packaging/Containerfile, and push it to your registry.
image:
  repository: gpushim
  tag: "" # Empty means the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# The name of the RuntimeClass and of its handler. Use "nvidia" to replace NVIDIA's toolkit.
name: gpushim
# Make gpushim the engine's default runtime. It then also runs the pods that name no RuntimeClass,
# such as NVIDIA's device plugin.
default: false

# The nodes' container engine: containerd, k3s or crio.
engine: containerd
# The path of the engine's configuration file. Empty means the engine's usual path.
engineConfig: ""
# The command that restarts the engine. It runs on the node, and only if the engine's configuration
# has changed. Empty means `systemctl restart` with the engine's usual unit.
restartCommand: ""
# The directory on the node in which gpushim and gpushimctl are installed. It must be writable.
binDir: /usr/local/bin

# The contents of /etc/gpushim/config.toml, written as YAML. If this is empty, each node keeps the
# file that it had.
config: {}
#  defaults: {rdma: auto}
#  network:
#    - {interface: enp94s0f1np1, subnet: 10.200.0.0/16}
#  kubernetes:
#    grant:
#      - {namespaces: [training-*], allow: [rdma, net]}

# How the nodes are labelled: "api" patches each node through the Kubernetes API, "nfd" writes a
# file for Node Feature Discovery, and "none" sets no labels.
labels: api

nodeSelector:
  kubernetes.io/os: linux
# The DaemonSet tolerates every taint, because it must set up a node before any pod there can use
# gpushim.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
resources:
  requests: {cpu: 1m, memory: 16Mi}
