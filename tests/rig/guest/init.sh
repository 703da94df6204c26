#!/bin/bash
# PID 1 of the emulated host. /rig is tests/rig; /share is writable.
set -eu
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8

mkdir -p /dev/pts /dev/shm
busybox mount -t devpts devpts /dev/pts
busybox mount -t tmpfs tmpfs /dev/shm
busybox mount -t tmpfs -o mode=755 tmpfs /run
busybox mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -m 1777 /run/lock
# libvirt hands mdevctl its input through /dev/stdin.
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin

hostname compute1
modprobe --all virtio_console virtio_net vfio-pci vfio_iommu_type1 igb mgpu
ip link set lo up
# QEMU's restricted user network: these addresses exist only inside it.
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
echo 4 > /sys/bus/pci/devices/0000:01:00.0/sriov_numvfs

# Debian 12's udev rule looks for mdevctl in the wrong directory, so no mdev
# starts by itself. That is left as shipped.
/lib/systemd/systemd-udevd --daemon
udevadm trigger --action=add --subsystem-match={pci,misc,net}
udevadm settle

virtlogd --daemon
libvirtd --daemon
python3 /rig/guest/agent.py &
echo 'rig: ready'
# While it waits, bash also reaps orphans.
wait
