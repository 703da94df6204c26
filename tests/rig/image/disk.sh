#!/bin/bash
# disk/: the emulated host's kernel, initramfs and root file system.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

mkdir disk
tree=disk/tree
cp -a root "$tree"

version=$(basename tools/kernel/lib/modules/*)
cp "tools/kernel/boot/vmlinuz-$version" disk/vmlinuz
modules=$tree/usr/lib/modules/$version
mkdir -p "$modules/extra"
cp -al "tools/kernel/lib/modules/$version/." "$modules"
rm -r "$modules"/kernel/{sound,drivers/{gpu,infiniband,media,net/wireless}}
cp modules/*.ko "$modules/extra"
chroot "$tree" depmod "$version"

chroot "$tree" sh -ec '
    groupadd --system --force kvm
    groupadd --system libvirt
    useradd --system --user-group --groups kvm libvirt-qemu
    useradd --system --user-group --groups libvirt \
        --create-home --home-dir /var/lib/nova nova
    install -d -o nova -g nova /var/lib/nova/instances
    chmod 755 /var/lib/nova'
mkdir -p "$tree"/{rig,share,var/log/libvirt/qemu} \
    "$tree"/etc/{libvirt,mdevctl.d/scripts.d/{callouts,notifiers}}
echo 'nova ALL = (root) NOPASSWD: /usr/local/bin/nova-rootwrap' \
    '/etc/nova/rootwrap.conf *' > "$tree/etc/sudoers.d/nova"
echo 'security_driver = "none"' > "$tree/etc/libvirt/qemu.conf"
cat > "$tree/etc/libvirt/libvirtd.conf" <<'END'
auth_unix_ro = "none"
auth_unix_rw = "none"
unix_sock_group = "libvirt"
unix_sock_rw_perms = "0770"
log_outputs = "3:file:/share/logs/libvirtd.log"
END
echo 'blacklist igbvf' > "$tree/etc/modprobe.d/rig.conf"
echo '127.0.0.1 localhost compute1' > "$tree/etc/hosts"
echo 0123456789abcdef0123456789abcdef > "$tree/etc/machine-id"
# Copied from this machine by the bootstrap.
: > "$tree/etc/resolv.conf"

initrd=disk/initrd.d
mkdir -p "$initrd"/{bin,dev,modules,root}
cp "$tree/bin/busybox" "$initrd/bin"
install "$(dirname "$0")/initramfs.sh" "$initrd/init"
chroot "$tree" modprobe --set-version "$version" --show-depends --all \
    virtio_pci virtio_blk crc32c_generic ext4 9pnet_virtio 9p |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
    while read -r module; do
        cp "$tree$module" "$initrd/modules"
        basename "$module"
    done > "$initrd/load-order"
(cd "$initrd" && find . | bin/busybox cpio -o -H newc) > disk/initrd

mke2fs -q -t ext4 -d "$tree" disk/root.img 20G
rm -r "$tree" "$initrd"
