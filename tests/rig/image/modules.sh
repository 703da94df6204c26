#!/bin/bash
# modules/: mtty, the kernel's sample mdev driver, and mgpu, built from it.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

work=tools/tmp/modules
rm -rf "$work"
mkdir -p "$work" modules
tar -x --occurrence -f tools/usr/src/linux-source-6.1.tar.xz -I 'xz -T0' \
    -O linux-source-6.1/samples/vfio-mdev/mtty.c > "$work/mtty.c"

# mtty counts its capacity in one global; mgpu needs a count per parent.
sed -e '/^module_\(init\|exit\)/d' \
    -e 's/^\tint nr_ports;/& atomic_t *avail;/' \
    -e 's/mdev_state->nr_ports = type->nr_ports;/& mdev_state->avail = type->avail;/' \
    -e 's/\(mdev_state->nr_ports, \)&mdev_avail_ports/\1mdev_state->avail/' \
    -e 's/&mdev_avail_ports/type->avail/' \
    -e 's/\.name = "mtty"/.name = "mgpu"/' \
    "$work/mtty.c" > "$work/mtty_body.c"
cp "$(dirname "$0")/mgpu.c" "$work"
echo 'obj-m += mtty.o mgpu.o' > "$work/Makefile"

headers=$(basename tools/usr/src/linux-headers-*-amd64)
chroot tools make -j2 -C "/usr/src/$headers" M=/tmp/modules modules
cp "$work"/*.ko modules
