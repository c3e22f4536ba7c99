# Built from packaging/Containerfile, and pushed to a registry of yours.
image:
  repository: gpushim
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# The RuntimeClass and its handler. "nvidia" takes the toolkit's place.
name: gpushim
# Also run pods that name no RuntimeClass, as NVIDIA's device plugin does.
default: false

# containerd, k3s or crio.
engine: containerd
# Its configuration file, where that is not the usual one.
engineConfig: ""
# Run on the node, and only when that file has changed. Empty means the engine's usual unit.
restartCommand: ""
# A writable folder of the node for the two programs.
binDir: /usr/local/bin

# /etc/gpushim/config.toml. Empty leaves the node's own file alone.
config: {}
#  defaults: {rdma: auto}
#  network:
#    - {interface: enp94s0f1np1, subnet: 10.200.0.0/16}
#  kubernetes:
#    grant:
#      - {namespaces: [training-*], allow: [rdma, net]}

# "api" sets the labels itself, "nfd" leaves them for Node Feature Discovery, and "none" sets none.
labels: api

nodeSelector:
  kubernetes.io/os: linux
# It must come before anything that needs it, whatever keeps other pods away.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
resources:
  requests: {cpu: 1m, memory: 16Mi}
