#!/bin/busybox sh
# shellcheck shell=sh
# Mount the emulated host's file systems and hand over to guest/init.sh.
set -e
while read -r module; do
    busybox insmod "/modules/$module"
done < /load-order
busybox mount -t devtmpfs dev /dev
busybox mount -t ext4 -o noatime /dev/vda /root
busybox mount -t ext4 -o noatime /dev/vdb /root/usr/local
busybox mount --move /dev /root/dev
busybox mount -t proc proc /root/proc
busybox mount -t sysfs sys /root/sys
for tag in rig share; do
    busybox mount -t 9p -o trans=virtio,msize=262144 "$tag" "/root/$tag"
done
exec busybox switch_root /root /bin/bash /rig/guest/init.sh
