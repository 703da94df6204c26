"""The hardware of one simulated hypervisor, and what the kernel shows of it.

It is a model, written from what real libvirt and a real kernel did on the rig.
"""

import collections
import os
import uuid as uuidlib

from lxml import etree
from nova.tests.fixtures import libvirt as fake

TYPE_A, TYPE_B = fake.NVIDIA_11_VGPU_TYPE, fake.NVIDIA_12_VGPU_TYPE
ERR_INTERNAL, ERR_INVALID, ERR_MISSING = 1, 55, 99


def error(message, code=ERR_INTERNAL):
    return fake.make_libvirtError(
        fake.libvirtError, message, error_code=code, error_message=message)


def nodedev_name(address):
    return 'pci_' + address.replace(':', '_').replace('.', '_')


def address_of(name):
    return '{}:{}:{}.{}'.format(*name.split('_')[1:])


def source_address(address):
    domain, bus, rest = address.split(':')
    slot, function = rest.split('.')
    return (f"<address domain='0x{domain}' bus='0x{bus}' slot='0x{slot}' "
            f"function='0x{function}'/>")


class Mdev:

    def __init__(self, machine, parent, kind, uuid):
        self.machine, self.parent_name = machine, parent
        self.kind, self.uuid = kind, uuid
        self.active = self.defined = self.autostart = self.broken = False

    def name(self):
        return f"mdev_{self.uuid.replace('-', '_')}{self.parent_name[3:]}"

    def XMLDesc(self, flags=0):
        return (
            f'<device><name>{self.name()}</name>'
            f'<parent>{self.parent_name}</parent>'
            f"<capability type='mdev'><type id='{self.kind}'/>"
            f"<uuid>{self.uuid}</uuid><iommuGroup number='0'/>"
            f'</capability></device>')

    def create(self, flags=0):
        if self.active:
            raise error('Device is already active', ERR_INVALID)
        self.machine.fire('create mdev')
        if self.broken or not self.machine.room(self.parent_name, self.kind):
            raise error(f"Unable to create mediated device '{self.uuid}'")
        self.active = True
        self.machine.mdevs[self.uuid] = self
        return 0

    def destroy(self):
        if not self.active:
            raise error(f"Device '{self.name()}' is not active", ERR_INVALID)
        if self.machine.user_of(self.uuid):
            raise error(f"Unable to destroy '{self.name()}': device in use")
        self.active = False
        self.vanish_if_unused()

    def undefine(self, flags=0):
        self.machine.fire('undefine mdev')
        if not self.defined:
            raise error(f"Node device '{self.name()}' is not defined",
                        ERR_INVALID)
        self.defined = False
        self.vanish_if_unused()

    def vanish_if_unused(self):
        if not (self.active or self.defined):
            self.machine.mdevs.pop(self.uuid, None)

    def setAutostart(self, autostart):
        self.autostart = bool(autostart)


class Machine:
    """Each machine has its own PCI bus, so an address also names the host.

    :param group_size: GPU functions in each IOMMU group.
    :param parents: plain mdev parents, which hold ``per_parent`` each.
    :param cards: SR-IOV GPUs. Each has ``card_vfs`` VFs that take one mdev,
        but holds only ``per_card``; ``states_limit`` if its driver says so.
    """

    def __init__(self, name, bus, sysfs, gpus=0, group_size=1, vfs=0,
                 parents=0, per_parent=1, cards=0, card_vfs=6, per_card=2,
                 states_limit=True):
        self.name, self.bus, self.sysfs = name, bus, sysfs
        self.per_parent, self.per_card = per_parent, per_card
        self.pci_info = fake.HostPCIDevicesInfo(0, 0, 0)
        self.connection = None
        self.mdevs, self.card_of, self.hidden = {}, {}, {}
        self.links, self.other_parents, self.strays = {}, {}, set()
        self.hooks = collections.defaultdict(list)
        # Libvirt calls that fail until further notice, and a count of all.
        self.outage, self.calls = set(), collections.Counter()
        # The native threads that made them.
        self.threads = set()
        # What libvirt refused, and the devices of each guest start.
        self.refused, self.started = [], []

        self.pf = self._add('PF', 0, 0, vf_ratio=vfs) if vfs else None
        self.vfs = [
            self._add('VF', 0, index + 1, vf_ratio=vfs, parent=(bus, 0, 0))
            for index in range(vfs)]
        self.gpus, self.parents = [], []
        for index in range(gpus):
            self.add_gpu(index // group_size, index % group_size)
        for index in range(parents):
            self._add_parent(12 + index, 0)
        for card in range(cards):
            for index in range(card_vfs):
                self._add_parent(20 + card * 4 + index // 8, index % 8,
                                 self._address(18, card), states_limit)

    def _address(self, slot, function):
        return f'0000:{self.bus:02x}:{slot:02x}.{function:x}'

    def _add(self, kind, slot, function, group=None, **details):
        if group is None:
            group = slot * 8 + function
        self.pci_info.add_device(
            kind, self.bus, slot, function, group, 0, **details)
        return self._address(slot, function)

    def add_gpu(self, card, function=0):
        slot = card + 1
        self.gpus.append(self._add('PCI', slot, function, group=slot * 8))
        return self.gpus[-1]

    def _add_parent(self, slot, function, card=None, states_limit=False):
        address = self._add(
            'MDEV_TYPES', slot, function, multiple_gpu_types=True)
        name = nodedev_name(address)
        self.parents.append(name)
        self.card_of[name] = card
        device = self.pci_info.devices[name]
        template = device.XMLDesc(0)
        device.XMLDesc = lambda flags=0: self._parent_xml(name, template)
        for kind in (TYPE_A, TYPE_B) if states_limit else ():
            self.write_sysfs(
                f'devices/{address}/mdev_supported_types/{kind}/description',
                f'num_heads=4, framebuffer=2048M, '
                f'max_instance={self.per_card}')

    def _parent_xml(self, name, template):
        tree = etree.fromstring(template)
        for kind in tree.xpath('//type[availableInstances]'):
            kind.find('availableInstances').text = str(
                self.room(name, kind.get('id')))
        if self.card_of[name]:
            tree.find('capability').append(etree.fromstring(
                f"<capability type='phys_function'>"
                f'{source_address(self.card_of[name])}</capability>'))
        return etree.tostring(tree, encoding='unicode')

    # mdevs

    def room(self, parent, kind):
        if parent not in self.pci_info.devices:
            return 0
        card = self.card_of[parent]
        active = [mdev for mdev in self.mdevs.values() if mdev.active]
        here = [mdev for mdev in active if mdev.parent_name == parent]
        on_card = here if card is None else [
            mdev for mdev in active if self.card_of[mdev.parent_name] == card]
        if any(mdev.kind != kind for mdev in on_card):
            return 0
        if card is None:
            return self.per_parent - len(here)
        return min(1 - len(here), self.per_card - len(on_card))

    def make_mdev(self, parent, kind=TYPE_A, uuid=None):
        uuid = uuid or str(uuidlib.uuid4())
        if uuid in self.mdevs and self.mdevs[uuid].active:
            raise error(f'mdev {uuid}: File exists')
        mdev = Mdev(self, parent, kind, uuid)
        mdev.create()
        return mdev

    # Holders

    @property
    def domains(self):
        return {d.UUIDString(): d for d in self.connection._vms.values()}

    def user_of(self, device):
        """The running domain, or the stray process, that has it open."""
        for domain in self.domains.values():
            if device in (domain.live or ()):
                return domain
        return 'stray' if device in self.strays else None

    def check_free(self, domain, devices):
        for device in devices:
            if ':' in device:
                what = 'PCI device'
                exists = nodedev_name(device) in self.pci_info.devices
                rivals = [gpu for gpu in self.gpus if gpu[:-1] == device[:-1]]
                rivals += (self.vfs if device == self.pf else
                           [self.pf] if device in self.vfs else [])
            else:
                what, rivals = 'mediated device', []
                exists = device in self.mdevs and self.mdevs[device].active
            if not exists:
                self._refuse(f"device not found: {what} '{device}' not found",
                             ERR_MISSING)
            for rival in [device, *rivals]:
                user = self.user_of(rival)
                if user == 'stray':
                    self._refuse(f'vfio {rival}: Device or resource busy')
                elif user and user.name() != domain.name():
                    self._refuse(f'{what} {rival} is in use by driver QEMU, '
                                 f'domain {user.name()}', ERR_INVALID)

    def _refuse(self, message, code=ERR_INTERNAL):
        self.refused.append(message)
        raise error(message, code)

    def start_stray(self, address):
        """As a plain QEMU would, which libvirt knows nothing of."""
        self.strays.add(address)
        self.write_sysfs(f'drivers/vfio-pci/{address}', '')
        self.write_sysfs(f'devices/{address}/enable', '1')

    def stop_stray(self, address):
        self.strays.remove(address)
        self.write_sysfs(f'devices/{address}/enable', '0')

    def write_sysfs(self, path, text):
        path = os.path.join(self.sysfs, 'sys/bus/pci', path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, 'w') as stream:
            stream.write(text + '\n')

    # Faults

    def once(self, event, callback):
        """Call back at the next define, start, destroy, attach, detach,
        migrate, "create mdev" or "undefine mdev"."""
        self.hooks[event].append(callback)

    def fail_once(self, event, message=None):
        def fail():
            raise error(message or f'injected {event} failure')
        self.once(event, fail)

    def fire(self, event):
        if self.hooks[event]:
            self.hooks[event].pop(0)()

    def unplug(self, name):
        self.hidden[name] = self.pci_info.devices.pop(name)

    def plug_back(self):
        self.pci_info.devices.update(self.hidden)
        self.hidden.clear()

    def power_cycle(self):
        for domain in self.domains.values():
            if domain.live is not None:
                domain.shutdown()
        for address in list(self.strays):
            self.stop_stray(address)
        for mdev in list(self.mdevs.values()):
            mdev.active = mdev.defined and mdev.autostart
            mdev.vanish_if_unused()
