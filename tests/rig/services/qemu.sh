#!/bin/bash
# In the tools chroot: the emulated host. hardware.py names its devices.
set -eu
cd /cache/run

# The overlays outlive a power cycle, but not a run.
if [[ ! -e root.qcow2 ]]; then
    qemu-img create -q -f qcow2 -F raw -b ../disk/root.img root.qcow2
    qemu-img create -q -f qcow2 -F raw -b ../nova/local.img local.qcow2
fi

# The guest reaches RabbitMQ and placement, and nothing else.
network=user,id=net,restrict=on,ipv6=off
for port in 25673 28778; do
    network+=",guestfwd=tcp:10.0.2.100:$port-cmd:socat - TCP:127.0.0.1:$port"
done

kernel_options='console=ttyS0 quiet panic=-1 intel_iommu=on iommu=pt'
kernel_options+=' net.ifnames=0 mitigations=off cryptomgr.notests'

# One processor: with two, the emulated kernel often stalls while it boots.
exec qemu-system-x86_64 \
    -machine q35,kernel-irqchip=split -accel tcg -cpu Nehalem -smp 1 -m 4096 \
    -nodefaults -display none -no-reboot -serial stdio \
    -device intel-iommu,intremap=on,caching-mode=on \
    -kernel ../disk/vmlinuz -initrd ../disk/initrd -append "$kernel_options" \
    -drive if=none,id=root,file=root.qcow2,cache=unsafe \
    -device virtio-blk-pci,addr=1,drive=root \
    -drive if=none,id=local,file=local.qcow2,cache=unsafe \
    -device virtio-blk-pci,addr=2,drive=local \
    -chardev socket,id=agent,path=agent.sock,server=on,wait=off \
    -device virtio-serial-pci,addr=3 -device virtserialport,chardev=agent \
    -fsdev local,id=rig,path=/rig,security_model=none,readonly=on \
    -device virtio-9p-pci,addr=4,fsdev=rig,mount_tag=rig \
    -fsdev local,id=share,path=share,security_model=none \
    -device virtio-9p-pci,addr=5,fsdev=share,mount_tag=share \
    -netdev "$network" -device virtio-net-pci,addr=6,netdev=net,romfile= \
    -device edu,addr=a.0,multifunction=on -device edu,addr=a.1 \
    -device pci-testdev,addr=c -device pci-testdev,addr=d \
    -device pcie-root-port,id=port1,chassis=1,addr=11 \
    -device igb,bus=port1,romfile=
