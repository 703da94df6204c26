"""Devices as the emulated host shows them, read without the guard's help."""

import shlex
import uuid
from xml.etree import ElementTree

from tests.rig import hardware
from tests.rig.host import Host
from tests.rig.progress import wait_for


def _is_pci(device: str) -> bool:
    return ':' in device


def _hostdev(device: str) -> str:
    if _is_pci(device):
        _, bus, slot, function = device.replace('.', ':').split(':')
        kind = "type='pci' managed='yes'"
        address = f"bus='0x{bus}' slot='0x{slot}' function='0x{function}'"
    else:
        kind, address = "type='mdev' model='vfio-pci'", f"uuid='{device}'"
    return (
        f"<hostdev mode='subsystem' {kind}>"
        f'<source><address {address}/></source></hostdev>'
    )


def _source(address: ElementTree.Element) -> str:
    if 'uuid' in address.attrib:
        return address.attrib['uuid']
    domain, bus, slot, function = (
        int(address.attrib[part], 16)
        for part in ('domain', 'bus', 'slot', 'function')
    )
    return f'{domain:04x}:{bus:02x}:{slot:02x}.{function:x}'


class Devices:
    """A device is a PCI address or an mdev's UUID."""

    def __init__(self, host: Host) -> None:
        self._host = host
        # Device -> the command that ends its holder.
        self._holders: dict[str, str] = {}

    def of_guest(self, domain: str) -> list[str]:
        """What a running domain has. Nothing, if it is not running."""
        root = ElementTree.fromstring(
            self._host.run(f'virsh dumpxml {domain}')
        )
        if 'id' not in root.attrib:
            return []
        return sorted(map(_source, root.iterfind('.//hostdev/source/address')))

    def mdevs(self) -> dict[str, str]:
        """The parent of each mdev that the kernel has."""
        links = self._host.run(
            "find /sys/bus/mdev/devices -type l -printf '%l\\n'"
        )
        return {
            path[-1]: path[-2]
            for path in (link.split('/') for link in links.split())
        }

    def definitions(self) -> dict[str, str]:
        """The parent of each mdev that mdevctl has a definition of."""
        lines = self._host.run('mdevctl list --defined').splitlines()
        return {line.split()[0]: line.split()[1] for line in lines}

    def create_mdev(self, gpu: str, mdev: str | None = None) -> str:
        """Define and start an mdev, as an operator would."""
        mdev = mdev or str(uuid.uuid4())
        self._host.run(
            f'mdevctl define -u {mdev} -p {gpu} -t {hardware.MDEV_TYPE}\n'
            f'mdevctl start -u {mdev}'
        )
        return mdev

    def remove_mdevs(self) -> None:
        for mdev in self.mdevs():
            self._host.attempt(f'mdevctl stop -u {mdev}')
        for mdev in self.definitions():
            self._host.attempt(f'mdevctl undefine -u {mdev}')
        wait_for(
            'libvirt to list no mdev',
            lambda: not self._host.run('virsh nodedev-list --all --cap mdev'),
        )

    def hold_in_domain(self, device: str) -> str:
        """Open a device in a domain that is not nova's. Return its name."""
        name = f'foreign-{len(self._holders) + 1}'
        xml = (
            f"<domain type='qemu'><name>{name}</name>"
            "<memory unit='MiB'>32</memory><os><type>hvm</type></os><devices>"
            "<controller type='usb' model='none'/><memballoon model='none'/>"
            f'{_hostdev(device)}</devices></domain>'
        )
        self._host.run(
            f'echo {shlex.quote(xml)} | virsh create --paused /dev/stdin'
        )
        self._holders[device] = f'virsh destroy {name}'
        return name

    def hold_in_qemu(self, device: str) -> None:
        """Open a device in a QEMU of root's that libvirt knows nothing of."""
        source = f'sysfsdev=/sys/bus/mdev/devices/{device}'
        if _is_pci(device):
            source = f'host={device}'
            self._host.run(
                'cd /sys/bus/pci\n'
                f'echo vfio-pci > devices/{device}/driver_override\n'
                f'echo {device} > drivers_probe'
            )
        pid = self._host.run(
            'qemu-system-x86_64 -S -m 32 -nodefaults -display none -daemonize'
            f' -pidfile /run/{device}.pid -device vfio-pci,{source}\n'
            f'cat /run/{device}.pid'
        )
        self._holders[device] = (
            f'kill {pid}; while kill -0 {pid}; do sleep 0.2; done'
        )

    def release(self, device: str) -> None:
        """End a device's holder, which must still be alive."""
        self._host.run(self._holders.pop(device))

    def release_all(self) -> None:
        for device in list(self._holders):
            self.release(device)
