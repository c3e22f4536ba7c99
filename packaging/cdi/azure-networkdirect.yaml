# NetworkDirect RDMA on Azure's older machines (NC24r, H16r), which have no verbs device.
# Copy this to /etc/cdi, then ask with the annotation
# cdi.k8s.io/rdma=azure.com/networkdirect=default
# The image brings Intel MPI and DAPL. Give it `--ulimit memlock=-1` and the host's network.
cdiVersion: 0.3.0
kind: azure.com/networkdirect
devices:
  - name: default
    containerEdits:
      env:
        - I_MPI_FABRICS=shm:dapl
        - I_MPI_DAPL_PROVIDER=ofa-v2-ib0
        - I_MPI_DYNAMIC_CONNECTION=0
      deviceNodes:
        - path: /dev/hvnd_rdma
      mounts:
        - hostPath: /etc/dat.conf
          containerPath: /etc/dat.conf
          options: [bind, ro]
