# NetworkDirect RDMA on Azure's older machines (NC24r, H16r), which have no verbs device.
# Copy this file to /etc/cdi, and ask for the device with this annotation:
#   cdi.k8s.io/rdma=azure.com/networkdirect=default
# The image must contain Intel MPI and DAPL. Run the container in the host's network, with
# `--ulimit memlock=-1`.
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
