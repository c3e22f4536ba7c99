apiVersion: v2
name: gpushim
description: An OCI runtime that gives pods their GPUs, peers, RDMA devices and fast interfaces
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
