"""Claims, audits and the choice of an mdev, on libvirt's test driver."""

from __future__ import annotations

import collections
import contextlib
import gc
import pathlib
import tempfile
import tracemalloc
from typing import Any
from typing import Callable
from unittest import mock
import uuid as uuidlib

import libvirt
from lxml import etree
from nova import objects
import nova.conf
from nova.pci import manager as pci_manager
from nova.virt.libvirt import driver as stock_driver

from benchmarks import timing
from nova_pci_guard.compute import books
from nova_pci_guard.compute import driver as guard_driver
from nova_pci_guard.core import address
from nova_pci_guard.core import audit
from nova_pci_guard.core import model

CONF = nova.conf.CONF
SAMPLES = pathlib.Path(__file__).parents[1] / 'tests' / 'samples'
PARENT, TYPE = 'pci_0000_00_0c_0', 'mgpu-1'
# Each of these is a round trip to a real libvirtd.
REMOTE = {
    libvirt.virConnect: ('listAllDomains', 'listAllDevices', 'listDevices',
                         'nodeDeviceLookupByName'),
    libvirt.virDomain: ('XMLDesc', 'isActive'),
    libvirt.virNodeDevice: ('XMLDesc',),
}


def _uuid(kind: int, index: int) -> str:
    return str(uuidlib.UUID(int=kind << 120 | index))


def _vf(index: int) -> tuple[int, int, int, int]:
    return 0, 16 + index // 256, index // 8 % 32, index % 8


def _sample(name: str) -> Any:
    return etree.parse(str(SAMPLES / f'{name}.xml')).getroot()


def _guest(index: int, mdev: str | None) -> Any:
    """The XML that nova wrote on the rig, with one VF and perhaps an mdev."""
    tree = _sample('nova-domain')
    tree.set('type', 'test')
    tree.find('name').text = f'instance-{index:08x}'
    tree.find('uuid').text = _uuid(1, index)
    for entry in tree.xpath('sysinfo//entry[@name="uuid"]'):
        entry.text = _uuid(1, index)
    first, second, mediated = tree.findall('devices/hostdev')
    for part, value in zip(('domain', 'bus', 'slot', 'function'), _vf(index)):
        first.find('source/address').set(part, hex(value))
    mediated.find('source/address').set('uuid', mdev or '')
    for unused in [second] if mdev else [second, mediated]:
        unused.getparent().remove(unused)
    return tree


def _node(guests: int, vfs: int, mdevs: int) -> Any:
    node = etree.Element('node')
    node.append(_sample('nodedev-mdev-parent'))
    for index in range(vfs):
        device = _sample('nodedev-vf')
        device.find('name').text = address.nodedev_name(
            address.join(*_vf(index)))
        device.find('capability/iommuGroup').set('number', str(100 + index))
        node.append(device)
    for index in range(mdevs):
        device, uuid = _sample('nodedev-mdev-active'), _uuid(2, index)
        device.find('name').text = f'mdev_{uuid.replace("-", "_")}{PARENT[3:]}'
        device.find('capability/uuid').text = uuid
        node.append(device)
    node.extend(_guest(index, _uuid(2, index) if index < mdevs - 8 else None)
                for index in range(guests))
    return node


class Compute:
    """Both drivers on one host. Each guest has a VF; 8 mdevs are idle."""

    def __init__(self, home: str, guests: int, vfs: int, mdevs: int) -> None:
        path = pathlib.Path(home, f'node-{vfs}.xml')
        path.write_bytes(etree.tostring(_node(guests, vfs, mdevs)))
        connection = libvirt.open(f'test://{path}')
        self.stock = stock_driver.LibvirtDriver(mock.Mock())
        self.ours = guard_driver.LibvirtDriver(mock.Mock())
        for driver in self.stock, self.ours:
            driver._host.get_connection = lambda: connection
        self.guard = self.ours.guard
        self.tracker = self._pci_tracker(guests, vfs)
        self.servers = {
            uuid: model.Server(uuid, 'h', True,
                               requests=(model.Request(uuid, 1),))
            for uuid in (_uuid(1, index) for index in range(guests))}
        self.provider = model.Provider('p', {
            _uuid(1, index): 1 for index in range(mdevs - 8)})
        found = self.audit()
        if found:
            raise AssertionError(f'the host is not healthy: {found[0]}')

    def _pci_tracker(self, guests: int, vfs: int) -> Any:
        rows = objects.PciDeviceList(objects=[objects.PciDevice(
            id=index, address=address.join(*_vf(index)), parent_addr=None,
            vendor_id='8086', product_id='10ca', dev_type='type-VF',
            numa_node=0, extra_info={}, compute_node_id=1,
            status='allocated' if index < guests else 'available',
            instance_uuid=_uuid(1, index) if index < guests else None,
            request_id=_uuid(1, index) if index < guests else None,
        ) for index in range(vfs)])
        with mock.patch.object(objects.PciDeviceList, 'get_by_compute_node',
                               return_value=rows):
            return pci_manager.PciDevTracker(
                None, objects.ComputeNode(id=1, numa_topology=None))

    def audit(self) -> list[Any]:
        """All of an audit but the requests to the conductor and placement."""
        host = self.guard.scanner.everything()
        return audit.compare(host, model.Books(
            books.rows(self.tracker.pci_devs), servers=self.servers,
            offers={PARENT: model.Offer(TYPE, 'VGPU')},
            vgpu_providers={PARENT: self.provider}), self.guard.policy)

    def claim(self) -> None:
        """The fence before a claim, and the update after it."""
        self.guard.fence_for_claim(self.tracker)
        self.guard.before_update(None, self.tracker)
        self.guard.report().encode()


def _calls(work: Callable[[], object]) -> int:
    counts: collections.Counter[str] = collections.Counter()

    def counted(method: Any) -> Any:
        def call(*args: Any) -> Any:
            counts[method.__name__] += 1
            return method(*args)
        return call

    with contextlib.ExitStack() as stack:
        for cls, names in REMOTE.items():
            for name in names:
                stack.enter_context(mock.patch.object(
                    cls, name, counted(getattr(cls, name))))
        work()
    return sum(counts.values())


def _compare(
    what: str, stock: Callable[[], object], guard: Callable[[], object],
    target: float,
) -> None:
    timing.show(
        what, timing.cpu_seconds(lambda _: stock(), repeat=9),
        timing.cpu_seconds(lambda _: guard(), repeat=9), target,
        f'libvirt calls: {_calls(stock)} and {_calls(guard)}')


def _growth_in_memory(compute: Compute, audits: int) -> int:
    tracemalloc.start()
    sizes = []
    for count in 10, audits:
        for _ in range(count):
            compute.audit()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return sizes[1] - sizes[0]


def run() -> None:
    libvirt.registerErrorHandler(lambda *args: None, None)
    CONF.set_override('enabled_mdev_types', [TYPE], 'devices')
    CONF.set_override('device_spec', ['{"vendor_id": "8086"}'], 'pci')
    with tempfile.TemporaryDirectory() as home:
        CONF.set_override('state_path', home)
        host = Compute(home, guests=256, vfs=272, mdevs=128)
        one_pass = host.stock._get_all_assigned_mediated_devices

        timing.heading('A compute with 256 guests')
        _compare('added to a claim, to one pass', one_pass, host.claim, 0.1)
        _compare('periodic audit, to one pass', one_pass, host.audit, 1.5)
        _compare(
            'choosing one of 128 mdevs',
            lambda: host.stock._get_existing_mdevs_not_assigned(
                PARENT, [TYPE]).pop(),
            lambda: host.guard.mdevs.provide({PARENT: 1})[0], 0.2)
        if host.guard.errors.total:
            raise AssertionError('the guard met an error')

        timing.heading('Growth of the audit', '200', '2,000')
        small, large = (Compute(home, 16, vfs, 16) for vfs in (200, 2000))
        timing.show('VFs', timing.cpu_seconds(lambda _: small.audit()),
                    timing.cpu_seconds(lambda _: large.audit()), 12)
        growth = _growth_in_memory(Compute(home, 16, 32, 16), 1000)
        print(f'\nMemory after 1,000 audits: {growth:+} bytes')
