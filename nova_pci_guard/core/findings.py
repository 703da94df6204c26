"""Findings: the one currency of logs, reports, metrics and the command."""

from __future__ import annotations

import dataclasses
import enum
import shlex


class Code(str, enum.Enum):
    """Stable names, which operators put in ``ignore`` and in alerts."""

    PCI_HELD = 'pci-held'
    STRAY_HOLDER = 'stray-holder'
    PCI_RELATED = 'pci-related'
    PCI_SHARED_GROUP = 'pci-shared-group'
    PCI_MISSING = 'pci-missing'
    PCI_APPEARED = 'pci-appeared'
    VF_NO_VGPU_TYPE = 'vf-no-vgpu-type'
    QUARANTINED = 'quarantined'
    DEVICE_CONFLICT = 'device-conflict'
    SERVER_SHORT = 'server-short'
    FLAVOR_MISMATCH = 'flavor-mismatch'
    STALE_DOMAIN = 'stale-domain'
    STALE_MOVE_CONTEXT = 'stale-move-context'
    PCI_UNRECORDED = 'pci-unrecorded'
    PCI_ELSEWHERE = 'pci-elsewhere'
    PCI_SURPLUS = 'pci-surplus'
    PORT_REQUEST_STALE = 'port-request-stale'
    PORT_MISBOUND = 'port-misbound'
    ALLOCATION_SURPLUS = 'allocation-surplus'
    MDEV_OBSOLETE = 'mdev-obsolete'
    MDEV_IDLE = 'mdev-idle'
    MDEV_MISSING = 'mdev-missing'
    MDEV_WRONG_PARENT = 'mdev-wrong-parent'
    MDEV_UNALLOCATED = 'mdev-unallocated'
    MDEV_OTHER_TYPE = 'mdev-other-type'
    PARENT_NOT_READY = 'parent-not-ready'
    CARD_LIMIT_UNKNOWN = 'card-limit-unknown'
    SOURCE_UNREADABLE = 'source-unreadable'


@dataclasses.dataclass(frozen=True)
class Kind:
    """What a code means. ``remedy`` may name a finding's fields."""

    meaning: str
    action: str
    remedy: str
    # False for what a healthy host shows too.
    is_fault: bool = True


_WITHHOLD = 'withholds the device'
_REPORT = 'reports it'
_REBOOT = 'openstack server reboot --hard {server}'

KINDS = {
    Code.PCI_HELD: Kind(
        'Nova believes the device free, but a domain names it.',
        _WITHHOLD,
        'If the domain should not have it, see: virsh dumpxml {holder}',
    ),
    Code.STRAY_HOLDER: Kind(
        'The kernel shows the device open, and no domain explains that.',
        _WITHHOLD,
        'Find the process, as root: fuser -v /dev/vfio/* /dev/vfio/devices/*',
    ),
    Code.PCI_RELATED: Kind(
        'The device is the PF, a VF or an IOMMU-group sibling of a held one.',
        _WITHHOLD,
        'It returns with the held device.',
    ),
    Code.PCI_SHARED_GROUP: Kind(
        'The device shares an IOMMU group with one that a server has.',
        _WITHHOLD,
        'Ask for all the functions of the group in one flavor.',
        is_fault=False,
    ),
    Code.PCI_MISSING: Kind(
        'Nova has a row for a device that libvirt does not list.',
        'withholds the device until it is back',
        'If it is gone for good, restart nova-compute.',
    ),
    Code.PCI_APPEARED: Kind(
        'A device that nova is configured to use has no row.',
        'has nova read the devices again',
        'Restart nova-compute.',
    ),
    Code.VF_NO_VGPU_TYPE: Kind(
        'An NVIDIA VF has no vGPU type, so no guest can start on it.',
        _WITHHOLD,
        'Write a type to '
        '/sys/bus/pci/devices/{device}/nvidia/current_vgpu_type',
    ),
    Code.QUARANTINED: Kind(
        'An operator took the device out of scheduling.',
        _WITHHOLD,
        'nova-pci-guard release {target}',
        is_fault=False,
    ),
    Code.DEVICE_CONFLICT: Kind(
        'The device belongs to one server, and something else holds it.',
        _REPORT,
        'Stop the holder, or move the server: '
        'openstack server migrate {server}',
    ),
    Code.SERVER_SHORT: Kind(
        'A server has fewer devices than it asks for.',
        _REPORT,
        _REBOOT + ' (if that does not help: openstack server migrate '
        '{server})',
    ),
    Code.FLAVOR_MISMATCH: Kind(
        "Placement gives a server another number of vGPUs than its flavor "
        'asks for, as after a resize that failed at the last step.',
        _REPORT,
        'openstack server set --state active {server}; '
        'openstack server resize --flavor <flavor> {server}',
    ),
    Code.STALE_DOMAIN: Kind(
        'A server lives on another host, but its old domain here names the '
        'device.',
        "takes the device out of the stopped domain's definition",
        'Once you are sure that this copy is not needed: '
        'virsh destroy {holder}',
    ),
    Code.STALE_MOVE_CONTEXT: Kind(
        "A failed move left its context, so a rebuild would use that move's "
        'devices.',
        "drops the context, and keeps the requests that match the flavor",
        'openstack server migrate {server}',
    ),
    Code.PCI_UNRECORDED: Kind(
        'A guest has a device that it asks for, but the row does not say so.',
        'allocates the row to the server',
        _REBOOT,
    ),
    Code.PCI_ELSEWHERE: Kind(
        'The row belongs to a server that lives on another host.',
        'frees the row',
        'Run the guard in enforce mode.',
    ),
    Code.PCI_SURPLUS: Kind(
        'The row belongs to a server whose flavor and ports do not need it.',
        'frees the row once no domain names the device',
        _REBOOT,
    ),
    Code.PORT_REQUEST_STALE: Kind(
        'A server still asks for a VF for a port that it does not have.',
        'drops the request, once its row is free',
        _REBOOT,
    ),
    Code.PORT_MISBOUND: Kind(
        "A port is bound to another host or address than its server's VF.",
        'binds the port to the VF',
        'openstack server migrate {server}',
    ),
    Code.ALLOCATION_SURPLUS: Kind(
        'Placement gives a server more of a PCI provider than its rows do.',
        'trims the allocation',
        'openstack resource provider allocation unset --provider {target} '
        '{server}',
    ),
    Code.MDEV_OBSOLETE: Kind(
        'An idle mdev that the guard created is of a type no longer '
        'configured.',
        'removes it at once',
        'mdevctl stop -u {device}; mdevctl undefine -u {device}',
    ),
    Code.MDEV_IDLE: Kind(
        'No domain names the mdev, and mdev_cleanup covers it.',
        'reuses it, or removes it after mdev_idle_seconds',
        'None is needed.',
        is_fault=False,
    ),
    Code.MDEV_MISSING: Kind(
        "A server's domain names an mdev that is gone or inactive.",
        'brings it back with the same UUID',
        _REBOOT,
    ),
    Code.MDEV_WRONG_PARENT: Kind(
        "A server's mdev sits on another parent than its allocation.",
        'moves the allocation, if the two parents are alike',
        _REBOOT,
    ),
    Code.MDEV_UNALLOCATED: Kind(
        'An mdev is held, but placement has no allocation for it.',
        'reserves it in placement',
        'If the domain should not have it, see: virsh dumpxml {holder}',
    ),
    Code.MDEV_OTHER_TYPE: Kind(
        'An mdev of another type takes room on a parent that nova offers.',
        'offers only the room that is left',
        'If nothing needs it: '
        'mdevctl stop -u {device}; mdevctl undefine -u {device}',
    ),
    Code.PARENT_NOT_READY: Kind(
        'Placement knows an mdev parent that the host does not show.',
        'reserves the provider, and removes nothing',
        'Load the GPU driver, and enable its VFs or MIG instances.',
    ),
    Code.CARD_LIMIT_UNKNOWN: Kind(
        'An SR-IOV GPU does not say how many mdevs the card holds.',
        "keeps the card's idle mdevs",
        'Set [pci_guard] mdev_card_limits = {target}:<count>',
        is_fault=False,
    ),
    Code.SOURCE_UNREADABLE: Kind(
        'One of the accounts could not be read.',
        'keeps the last holds, and repairs and removes nothing',
        'Mend the cause that the finding names.',
    ),
}


@dataclasses.dataclass(frozen=True)
class Finding:
    code: Code
    # A PCI address, an mdev's UUID, a parent's name, or an unreadable source.
    device: str
    evidence: str
    # The domain, process or server that has the device.
    holder: str = ''
    server: str = ''
    # The other object concerned: a request, port, provider, parent or type.
    target: str = ''
    # The device must stay out of the tracker's pools.
    withhold: bool = False
    # The code's repair is safe on this evidence.
    repairable: bool = False

    @property
    def kind(self) -> Kind:
        return KINDS[self.code]

    @property
    def key(self) -> tuple[Code, str, str, str]:
        """Equal for the same finding on two audits."""
        return self.code, self.device, self.server, self.target

    @property
    def remedy(self) -> str:
        # People paste remedies into a shell, and anyone can name a domain.
        return self.kind.remedy.format(
            **{**vars(self), 'holder': shlex.quote(self.holder)})

    def __str__(self) -> str:
        holder = f', held by {self.holder}' if self.holder else ''
        return printable(
            f'[{self.code.value}] {self.device}{holder}: {self.evidence}')


def printable(text: str) -> str:
    """Keep a name that someone else chose from forging lines or escapes."""
    return ''.join(
        char if char.isprintable() else repr(char)[1:-1] for char in text)
