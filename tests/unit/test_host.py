"""The host reader, on real libvirt XML and on real libvirt-python."""

import os
import pathlib

import fixtures
import testtools

from nova_pci_guard.core import model
from nova_pci_guard.host import hypervisor
from nova_pci_guard.host import kernel
from nova_pci_guard.host import scanner
from nova_pci_guard.host import state
from nova_pci_guard.host import xml

SAMPLES = pathlib.Path(__file__).parents[1] / 'samples'
MDEV = 'aaaaaaaa-0000-4000-8000-000000000001'


def sample(name):
    return (SAMPLES / f'{name}.xml').read_text()


def source(bus, domain='0x0000', kind=''):
    return (f"<source><address {kind} domain='{domain}' bus='{bus:#x}' "
            f"slot='0x00' function='0x1'/></source>")


def hostdev(bus, **kwargs):
    return (f"<hostdev mode='subsystem' type='pci'>{source(bus, **kwargs)}"
            f'</hostdev>')


def domain(name, *devices):
    return (f"<domain type='test'><name>{name}</name><uuid>"
            f'00000000-0000-4000-8000-{name.encode().hex():0>12}</uuid>'
            f'<memory>1024</memory><os><type>hvm</type></os>'
            f'<devices>{"".join(devices)}</devices></domain>')


class CapturedXML(testtools.TestCase):

    def test_domains(self):
        self.assertEqual(
            {'0000:00:08.0', '0000:01:10.0',
             'e30657fb-2c48-432c-aac3-7ac1b90d49b6'},
            xml.domain(sample('nova-domain')).devices)
        mdev, = xml.domain(sample('domain-live-mdev')).devices
        self.assertRegex(mdev, '^aaaaaaaa-')

    def test_vf(self):
        self.assertEqual(
            model.Function('0000:01:10.0', '8086', '10ca', '0000:01:00.0', 16),
            xml.function_or_link(sample('nodedev-vf')))

    def test_mdevs(self):
        mdev = xml.mdev(sample('nodedev-mdev-active'))
        self.assertEqual((MDEV, 'pci_0000_00_0c_0', 'mgpu-1'),
                         (mdev.uuid, mdev.parent, mdev.type))
        old = sample('nodedev-mdev-active').replace(f'<uuid>{MDEV}</uuid>', '')
        self.assertEqual(mdev, xml.mdev(old))
        self.assertEqual(
            'mgpu-1', xml.mdev(sample('nodedev-mdev-inactive')).type)

    def test_parents(self):
        self.assertEqual(
            model.Parent('pci_0000_00_0c_0', {'mgpu-1': 4, 'mgpu-2': 2}),
            xml.parent(sample('nodedev-mdev-parent')))
        self.assertEqual(
            model.Parent('mtty_mtty', {'mtty-1': 24, 'mtty-2': 12}),
            xml.parent(sample('nodedev-mtty')))

    def test_device_with_no_address_is_an_error_not_nothing(self):
        for broken in ("<hostdev type='pci'/>", '<hostdev', (
                "<hostdev type='mdev'><source><address uuid='x'/></source>"
                '</hostdev>')):
            self.assertRaises(
                xml.UnparsableXML, xml.domain, domain('a', broken))


class RealLibvirt(testtools.TestCase):

    def setUp(self):
        super().setUp()
        try:
            import libvirt
        except ImportError:
            if os.environ.get('NEEDS_LIBVIRT') and os.environ.get('CI'):
                raise
            self.skipTest('needs libvirt-python, which needs libvirt-dev '
                          '(or libvirt-devel)')
        libvirt.registerErrorHandler(lambda *args: None, None)
        home = self.useFixture(fixtures.TempDir()).path
        self.useFixture(fixtures.MockPatchObject(kernel, 'ROOT', home))
        node = pathlib.Path(home, 'node.xml')
        devices = map(sample, (
            'nodedev-vf', 'nodedev-mdev-parent', 'nodedev-mdev-active'))
        node.write_text(
            f'<node>{"".join(devices)}<device><name>net_vf0</name>'
            f"<parent>pci_0000_01_10_0</parent><capability type='net'>"
            f'<interface>vf0</interface></capability></device></node>')
        self.connection = libvirt.open(f'test://{node}')
        self.scanner = scanner.Scanner(
            lambda: hypervisor.Hypervisor(self.connection),
            state.StateFile(home, 'node'))

    def only_domain(self):
        host = self.scanner.everything()
        self.assertEqual({}, host.errors)
        found, = host.domains.values()
        return found

    def test_node_devices(self):
        host = self.scanner.everything()
        self.assertEqual({}, host.errors)
        self.assertEqual('0000:01:00.0', host.functions['0000:01:10.0'].pf)
        self.assertEqual(4, host.parents['pci_0000_00_0c_0'].room['mgpu-1'])
        self.assertTrue(host.mdevs[MDEV].active)

    def test_every_way_to_hold_a_device(self):
        self.connection.defineXML(domain(
            'a', hostdev(1), hostdev(2, domain='0x10000'),
            "<interface type='hostdev'>"
            + source(3, kind="type='pci'") + '</interface>',
            "<interface type='direct'><source dev='vf0' mode='passthrough'/>"
            '</interface>',
            "<interface type='direct'><source dev='eth0' mode='bridge'/>"
            '</interface>',
            "<hostdev mode='subsystem' type='usb'><source>"
            "<address bus='1' device='2'/></source></hostdev>",
            f"<hostdev mode='subsystem' type='mdev' model='vfio-pci'><source>"
            f"<address uuid='{MDEV.upper()}'/></source></hostdev>"))
        found = self.only_domain()
        self.assertEqual({'0000:01:00.1', '10000:02:00.1', '0000:03:00.1',
                          '0000:01:10.0', MDEV}, found.defined)
        self.assertEqual({'0000:01:10.0'}, found.indirect)
        self.assertFalse(found.running)

    def test_live_and_persistent_views_are_both_read_each_time(self):
        self.connection.defineXML(domain('a', hostdev(1))).create()
        self.assertEqual({'0000:01:00.1'}, self.only_domain().devices)
        self.connection.defineXML(domain('a', hostdev(2)))
        found, = self.scanner.for_pci_claim().domains.values()
        self.assertEqual(({'0000:01:00.1'}, {'0000:02:00.1'}),
                         (found.live, found.defined))

    def test_transient_domain_and_one_that_is_gone(self):
        running = self.connection.createXML(domain('a', hostdev(1)))
        uuid = self.only_domain().uuid
        self.assertEqual({'0000:01:00.1'}, self.scanner.devices_of(uuid))
        running.destroy()
        self.assertEqual(set(), self.scanner.devices_of(uuid))

    def test_lost_connection_keeps_the_holds_and_a_new_one_is_read(self):
        import libvirt
        self.connection.defineXML(domain('a', hostdev(1)))
        self.only_domain()
        self.connection.close()
        host = self.scanner.for_pci_claim()
        self.assertIn('libvirt domains', host.errors)
        self.assertIn('0000:01:00.1', host.holders)

        self.connection = libvirt.open('test:///default')
        self.addCleanup(
            self.connection.defineXML(domain('b', hostdev(2))).undefine)
        host = self.scanner.for_pci_claim()
        self.assertEqual({}, host.errors)
        self.assertEqual({'0000:02:00.1'}, host.holders.keys())


class Kernel(testtools.TestCase):

    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.kernel = kernel.Kernel(str(self.root))

    def make(self, path, text='', link=None):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(link) if link else path.write_text(f'{text}\n')

    def test_open_means_enabled_by_a_vfio_driver_and_unexplained(self):
        for slot, (driver, enable) in enumerate([
            ('vfio-pci', 1), ('mlx5_vfio_pci', 1), ('vfio-pci', 0),
            ('igb', 1), ('vfio-pci', 1),
        ]):
            self.make(f'sys/bus/pci/drivers/{driver}/0000:00:0{slot}.0')
            self.make(f'sys/bus/pci/devices/0000:00:0{slot}.0/enable', enable)
        self.assertEqual(['0000:00:00.0', '0000:00:01.0'],
                         sorted(self.kernel.open_functions({'0000:00:04.0'})))

    def test_process_is_named_by_group_or_by_iommufd_device(self):
        self.make('sys/bus/pci/devices/0000:00:01.0/vfio-dev/vfio3/dev')
        self.make(f'sys/bus/mdev/devices/{MDEV}/iommu_group', link='../g/2')
        self.make('sys/bus/pci/devices/0000:00:02.0/iommu_group', link='g/22')
        for pid, name, node in (7, 'testpmd', 'devices/vfio3'), (8, 'qemu', 2):
            self.make(f'proc/{pid}/comm', name)
            self.make(f'proc/{pid}/fd/9', link=f'/dev/vfio/{node}')
        self.assertEqual(
            {'0000:00:01.0': 'testpmd (pid 7)', MDEV: 'qemu (pid 8)'},
            self.kernel.processes_holding(
                ['0000:00:01.0', '0000:00:02.0', MDEV]))

    def test_hidden_sysfs_is_said_once(self):
        log = self.useFixture(fixtures.FakeLogger())
        for _ in range(2):
            self.assertEqual([], self.kernel.open_functions(()))
        self.assertEqual(1, log.output.count('is hidden'))
