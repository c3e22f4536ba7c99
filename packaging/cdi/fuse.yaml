# An example CDI spec. Copy this file to /etc/cdi, and ask for the device with this annotation:
#   cdi.k8s.io/fuse=example.com/fuse=default
cdiVersion: 0.3.0
kind: example.com/fuse
devices:
  - name: default
    containerEdits:
      deviceNodes:
        - path: /dev/fuse
          permissions: rw
