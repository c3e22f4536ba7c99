# An example spec. Copy it to /etc/cdi, then ask with the annotation
# cdi.k8s.io/fuse=example.com/fuse=default
cdiVersion: 0.3.0
kind: example.com/fuse
devices:
  - name: default
    containerEdits:
      deviceNodes:
        - path: /dev/fuse
          permissions: rw
