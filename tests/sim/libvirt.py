"""Nova's fake libvirt, made as strict about host devices as the real one.

Nova's starts any number of guests on one device, has a single view of a
domain, and cannot remove an mdev. This works below the driver, so it treats
the guard's driver exactly like the stock one.
"""

import copy
import functools
import threading
from urllib import parse
import uuid as uuidlib

from lxml import etree
from nova.tests.fixtures import libvirt as fake

from tests.sim import machine as hardware

HOST_DEVICES = ('hostdev | interface[@type="hostdev" or @type="vdpa"]'
                ' | interface[@type="direct"][source/@mode="passthrough"]')
CAP_NET, CAP_MDEV, INACTIVE, ACTIVE = 1 << 4, 1 << 14, 1 << 30, 1 << 31
LIVE, CONFIG = fake.VIR_DOMAIN_AFFECT_LIVE, fake.VIR_DOMAIN_AFFECT_CONFIG


def hostdev(device):
    if ':' in device:
        return (f"<hostdev mode='subsystem' type='pci'><source>"
                f'{hardware.source_address(device)}</source></hostdev>')
    return (f"<hostdev mode='subsystem' type='mdev' model='vfio-pci'><source>"
            f"<address uuid='{device}'/></source></hostdev>")


def call(method):
    """Count a libvirt call, and fail it during an outage."""
    @functools.wraps(method)
    def counted(self, *args, **kwargs):
        self.machine.calls[method.__name__] += 1
        self.machine.threads.add(threading.get_native_id())
        if method.__name__ in self.machine.outage:
            raise hardware.error('Cannot write data: Broken pipe')
        return method(self, *args, **kwargs)
    return counted


class Domain(fake.Domain):
    """``config`` and ``live`` map each host device to its element."""

    def __init__(self, connection, xml):
        self.machine = connection.machine
        tree = etree.fromstring(xml)
        self.config, self.live, self.saved = {}, None, None
        self.garbled = False
        for element in tree.find('devices').xpath(HOST_DEVICES):
            self.config[self._identity(element)] = element
            element.getparent().remove(element)
        super().__init__(connection, etree.tostring(tree, encoding='unicode'))

    def _identity(self, element):
        address = element.find('source/address')
        if address is None:
            return self.machine.links[element.find('source').get('dev')]
        return address.get('uuid') or '{:04x}:{:02x}:{:02x}.{:x}'.format(*(
            int(address.get(part), 16)
            for part in ('domain', 'bus', 'slot', 'function')))

    def createWithFlags(self, flags):
        wanted = self.config if self.saved is None else self.saved
        self.machine.started.append(sorted(wanted))
        self.machine.fire('start')
        self.machine.check_free(self, wanted)
        self.live, self.saved = dict(wanted), None
        super().createWithFlags(flags)

    def isActive(self):
        return int(self.live is not None)

    def _stopped(self):
        self.live, self._state = None, fake.VIR_DOMAIN_SHUTOFF

    def destroy(self):
        self.machine.fire('destroy')
        super().destroy()
        self._stopped()

    def shutdown(self):
        super().shutdown()
        self._stopped()

    def managedSave(self, flags):
        if self.live:
            raise hardware.error(
                'domain has assigned host devices', hardware.ERR_INVALID)
        self.saved = self.live
        super().managedSave(flags)
        self._stopped()

    @call
    def XMLDesc(self, flags=0):
        tree = etree.fromstring(super().XMLDesc(flags))
        inactive = self.live is None or flags & fake.VIR_DOMAIN_XML_INACTIVE
        view = self.config if inactive else self.live
        for device, element in list(view.items()):
            element = copy.deepcopy(element)
            if element.find('alias') is None:
                alias = ''.join(filter(str.isalnum, device))
                etree.SubElement(element, 'alias', name=f'hostdev{alias}')
            tree.find('devices').append(element)
        text = etree.tostring(tree, encoding='unicode')
        return text[:len(text) // 2] if self.garbled else text

    def _host_device(self, xml, flags):
        """The element and the views concerned, if it is a host device."""
        wrapper = etree.fromstring(f'<devices>{xml}</devices>')
        if not wrapper.xpath(HOST_DEVICES):
            return None, []
        flags = flags or (CONFIG if self.live is None else LIVE)
        views = [self.config] if flags & CONFIG else []
        if flags & LIVE and self.live is not None:
            views.append(self.live)
        return wrapper[0], views

    def attachDeviceFlags(self, xml, flags):
        element, views = self._host_device(xml, flags)
        if element is None:
            return super().attachDeviceFlags(xml, flags)
        device = self._identity(element)
        if any(view is self.live for view in views):
            self.machine.fire('attach')
            self.machine.check_free(self, [device])
        for view in views:
            view[device] = element

    def detachDeviceFlags(self, xml, flags):
        element, views = self._host_device(xml, flags)
        if element is None:
            return super().detachDeviceFlags(xml, flags)
        if any(view is self.live for view in views):
            self.machine.fire('detach')
        for view in views:
            view.pop(self._identity(element), None)

    def migrateToURI3(self, destination, params, flags):
        try:
            self._migrate(destination, params)
        except fake.libvirtError:
            self.fail_job()
            raise

    def _migrate(self, destination, params):
        self.machine.fire('migrate')
        target = self._connection.peers[parse.urlparse(destination).netloc]
        arrived = Domain(target.connection, params['destination_xml'])
        arrived.createWithFlags(0)
        target.connection._vms[arrived.name()] = arrived
        self.complete_job()
        self.shutdown()
        self.undefine()


class NodeDevice(fake.NodeDevice):

    def listCaps(self):
        return ['net']


class Connection(fake.Connection):

    def __init__(self, machine, peers):
        self.machine, self.peers = machine, peers
        super().__init__(
            'qemu:///system', hostname=machine.name, pci_info=machine.pci_info,
            version=max(10000000, fake.FAKE_LIBVIRT_VERSION),
            hv_version=max(8002002, fake.FAKE_QEMU_VERSION),
            host_info=fake.HostInfo(cpu_nodes=1, cpu_sockets=1, cpu_cores=6,
                                    cpu_threads=2, kB_mem=64 << 20))
        machine.connection = self

    def defineXML(self, xml):
        self.machine.fire('define')
        domain = Domain(self, xml)
        old = self._vms.get(domain.name())
        if old:
            # Defining anew neither stops a guest nor drops its saved state.
            domain.live, domain.saved = old.live, old.saved
            domain._state = old._state
        self._vms[domain.name()] = domain
        return domain

    def foreign_domain(self, *devices, running=True, name='foreign'):
        """A domain that nova did not make; takes devices or elements."""
        elements = ''.join(d if '<' in d else hostdev(d) for d in devices)
        domain = self.defineXML(
            f"<domain type='kvm'><name>{name}</name>"
            f'<uuid>{uuidlib.uuid4()}</uuid><memory>1024</memory>'
            f'<vcpu>1</vcpu><os><type>hvm</type></os>'
            f'<devices>{elements}</devices></domain>')
        if running:
            domain.createWithFlags(0)
        return domain

    @call
    def listAllDomains(self, flags=0):
        active = fake.VIR_CONNECT_LIST_DOMAINS_ACTIVE
        inactive = fake.VIR_CONNECT_LIST_DOMAINS_INACTIVE
        return [domain for domain in list(self._vms.values())
                if not flags
                or flags & (active if domain.isActive() else inactive)]

    @call
    def lookupByUUIDString(self, uuid):
        for domain in list(self._vms.values()):
            if domain.UUIDString() == uuid:
                return domain
        raise hardware.error(f'Domain not found: {uuid}',
                             fake.VIR_ERR_NO_DOMAIN)

    def _mdevs(self):
        return list(self.machine.mdevs.values())

    @call
    def listDevices(self, cap, flags=0):
        if cap == 'mdev':
            return [mdev.name() for mdev in self._mdevs()]
        found = list(super().listDevices(cap, flags))
        if cap == 'mdev_types':
            found += self.machine.other_parents
        return found

    @call
    def listAllDevices(self, flags=0):
        found = super().listAllDevices(flags)
        if flags & CAP_NET:
            found += [NodeDevice(self, (
                f'<device><name>net_{name}</name>'
                f'<parent>{hardware.nodedev_name(address)}</parent>'
                f"<capability type='net'><interface>{name}</interface>"
                f'</capability></device>'
            )) for name, address in self.machine.links.items()]
        if flags & CAP_MDEV:
            states = flags & (ACTIVE | INACTIVE) or ACTIVE | INACTIVE
            found += [mdev for mdev in self._mdevs()
                      if states & (ACTIVE if mdev.active else INACTIVE)]
        return found

    @call
    def nodeDeviceLookupByName(self, name):
        if name in self.machine.other_parents:
            return NodeDevice(self, self.machine.other_parents[name])
        if not name.startswith('mdev'):
            return super().nodeDeviceLookupByName(name)
        for mdev in self._mdevs():
            if mdev.name() == name:
                return mdev
        raise hardware.error(f'Node device not found: {name}',
                             fake.VIR_ERR_NO_NODE_DEVICE)

    def nodeDeviceCreateXML(self, xml, flags=0):
        return self.machine.make_mdev(*_mdev_fields(xml))

    def nodeDeviceDefineXML(self, xml, flags=0):
        parent, kind, uuid = _mdev_fields(xml)
        mdev = self.machine.mdevs.setdefault(
            uuid, hardware.Mdev(self.machine, parent, kind, uuid))
        mdev.defined = True
        return mdev


def _mdev_fields(xml):
    tree = etree.fromstring(xml)
    return (tree.findtext('parent'), tree.find('.//type').get('id'),
            tree.findtext('.//uuid'))
