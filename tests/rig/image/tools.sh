#!/bin/bash
# tools/: a chroot with everything that runs outside the emulated host.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# The kernel that matches the headers is unpacked, not installed: that would
# build an initramfs which nothing boots.
# shellcheck disable=SC2016  # mmdebstrap's shell expands it
HOOK='cd "$1/usr/src" && headers=$(echo linux-headers-*-amd64) &&
    APT_CONFIG=$MMDEBSTRAP_APT_CONFIG \
        apt-get download "linux-image-${headers#linux-headers-}" &&
    dpkg -x linux-image-*.deb "$1/kernel" && rm linux-image-*.deb'

# Debian 12's own QEMU has no igb, the only NIC that it can emulate VFs for.
bootstrap tools \
    {qemu-system-{x86,common,data},qemu-utils,seabios}/bookworm-backports \
    socat rabbitmq-server mariadb-server-core mariadb-client-core \
    make linux-headers-amd64 linux-source-6.1

echo '127.0.0.1 localhost' > tools/etc/hosts
mkdir tools/{cache,rig}
