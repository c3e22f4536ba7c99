#!/bin/busybox sh
# shellcheck shell=sh
# The VM's first process. Its root filesystem is the simulated host's, under an in-memory overlay.
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mkdir /node /layer /new
mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 node /node
mount -t tmpfs tmpfs /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/node,upperdir=/layer/upper,workdir=/layer/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t devtmpfs dev /new/dev
mount -t tmpfs -o mode=755 tmpfs /new/run
exec switch_root /new /bin/sh /etc/vm-command
