"""The devices that services/qemu.sh emulates and etc/compute.conf offers."""

# igb virtual functions, each in an IOMMU group of its own. Alias "vf".
VF_A, VF_B = '0000:01:10.0', '0000:01:10.2'
# Alias "card" is 0000:00:0a.0 and .1, which share an IOMMU group.

# mdev parents, each with room for four of MDEV_TYPE.
GPUS = ('0000:00:0c.0', '0000:00:0d.0')
MDEV_TYPE = 'mgpu-1'


def other_gpu(gpu: str) -> str:
    return GPUS[1 - GPUS.index(gpu)]


def libvirt_name(address: str) -> str:
    return 'pci_' + address.replace(':', '_').replace('.', '_')
