#!/bin/bash
# root/: the emulated host's packages.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

bootstrap root \
    libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients \
    python3-libvirt python3-installer qemu-system-x86 qemu-utils mdevctl \
    udev kmod procps iproute2 busybox-static sudo dmidecode tzdata
