"""Start nova's services on simulated hosts, with or without the guard."""

import functools
import io
import json
import os
import sys
import time
import warnings

import fixtures
from nova import context
from nova.compute import manager
import nova.conf
from nova.tests.fixtures import libvirt as fake
from nova.tests.functional.libvirt import base
from nova.virt.libvirt import driver
from oslo_config import cfg
from oslo_messaging.rpc import dispatcher

from nova_pci_guard import conf
from tests.sim import libvirt
from tests.sim import machine as hardware

CONF = nova.conf.CONF
FILTER = 'nova_pci_guard.scheduler.PciGuardFilter'
GPU_SPEC = {'vendor_id': fake.PCI_VEND_ID, 'product_id': fake.PCI_PROD_ID}
VF_SPEC = {'vendor_id': fake.PCI_VEND_ID, 'product_id': fake.VF_PROD_ID}
PF_SPEC = {'vendor_id': fake.PCI_VEND_ID, 'product_id': fake.PF_PROD_ID}


def load_guard(directory):
    """Through the entry point, as parsing a real nova.conf does."""
    path = os.path.join(directory, 'guard.conf')
    with open(path, 'w') as stream:
        stream.write('[DEFAULT]\nconfig_source = pci_guard\n'
                     '[pci_guard]\ndriver = nova_pci_guard\n')
    cfg.ConfigOpts()([], default_config_files=[path])
    conf.register(CONF)


def paste_config():
    """The fixtures expect a source tree; a wheel puts the file here."""
    return os.path.join(sys.prefix, 'etc', 'nova', 'api-paste.ini')


class Services(base.ServersTestBase):
    ADMIN_API = True
    # A failed cast must not raise in its sender.
    CAST_AS_CALL = False
    microversion = 'latest'

    guarded = True
    # None means: as the computes.
    guarded_scheduler = None
    pci_in_placement = False

    def setUp(self):
        if self.pci_in_placement and 'report_in_placement' not in CONF.pci:
            self.skipTest('this nova has no PCI in placement')
        if not hasattr(base.ServersTestBase, 'CAST_AS_CALL'):
            self.patch('nova.tests.fixtures.CastAsCallFixture',
                       lambda *args: fixtures.Fixture())
        self.directory = self.useFixture(fixtures.TempDir()).path
        load_guard(self.directory)
        super().setUp()
        # Nova's tests turn its libraries' deprecations into errors.
        warnings.simplefilter('ignore')
        # Used outside the block, which holds a lock of nova's fixtures.
        with context.target_cell(context.get_admin_context(),
                                 self.cell_mappings['cell1']) as targeted:
            self.context = targeted
        self.neutron = self.useFixture(base.LibvirtNeutronFixture(self))
        self.machines = {}
        self._configure()
        self._stub_disks()
        self._stub_sysfs()
        # Nova's fake has other values for these than libvirt.
        flags = 'nova.tests.fixtures.libvirt.VIR_CONNECT_LIST_NODE_DEVICES_'
        self.patch(flags + 'CAP_MDEV', libvirt.CAP_MDEV)
        self.patch(flags + 'INACTIVE', libvirt.INACTIVE)
        self._track_work()

    def patch(self, name, value):
        self.useFixture(fixtures.MonkeyPatch(name, value))

    def _setup_compute_service(self):
        self.flags(group='wsgi', api_paste_config=paste_config())

    def _setup_scheduler_service(self):
        options = CONF.filter_scheduler
        guarded = (self.guarded if self.guarded_scheduler is None
                   else self.guarded_scheduler)
        self.flags(
            group='filter_scheduler',
            available_filters=[*options.available_filters, FILTER],
            enabled_filters=[
                *options.enabled_filters,
                'PciGuardFilter' if guarded else 'PciPassthroughFilter',
                'NUMATopologyFilter'])
        return self.start_service('scheduler')

    def _configure(self):
        physnet = {'physical_network': 'physnet4'}
        specs = [GPU_SPEC, {**VF_SPEC, **physnet}, {**PF_SPEC, **physnet}]
        option = ('device_spec' if 'device_spec' in CONF.pci
                  else 'passthrough_whitelist')
        alias = dict(GPU_SPEC, name='gpu', device_type='type-PCI')
        self.flags(group='pci', alias=[json.dumps(alias)],
                   **{option: [json.dumps(spec) for spec in specs]})
        if self.pci_in_placement:
            self.flags(group='pci', report_in_placement=True)
            self.flags(group='filter_scheduler', pci_in_placement=True)
        self.flags(state_path=self.directory)
        if 'response_validation' in CONF.api:
            # It is most of the cost of a request, and not what we test.
            self.flags(group='api', response_validation='ignore')
        self.flags(group='compute', cpu_dedicated_set='0-3',
                   cpu_shared_set='4-11')
        self.flags(group='libvirt', device_detach_timeout=1,
                   device_detach_attempts=1)

    def _stub_disks(self):
        stock = 'nova.virt.libvirt.driver.LibvirtDriver.'
        self.patch(stock + '_get_instance_disk_info', lambda *a, **k: [])
        self.patch(stock + 'delete_instance_files', lambda *a, **k: True)
        self.patch(stock + 'snapshot', lambda *a, **k: None)
        self.patch('os.rename', lambda *a, **k: None)
        cleanup = driver.LibvirtDriver._cleanup_resize

        def as_own_host(instance, *args):
            # All the computes share one CONF.host.
            self.flags(host=instance._host.get_hostname())
            return cleanup(instance, *args)
        self.patch(stock + '_cleanup_resize', as_own_host)

        def file_open(path, *args, **kwargs):
            if not path.endswith('unrescue.xml'):
                return io.BytesIO(b'')
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return open(path, *args, **kwargs)
        self.patch('nova.virt.libvirt.utils.file_open', file_open)

    def _stub_sysfs(self):
        self.patch('nova_pci_guard.host.kernel.ROOT', self.directory)
        for name in 'sys/bus/pci/drivers/pcieport', 'proc/self':
            os.makedirs(os.path.join(self.directory, name))

        # Before 2024.2 nova makes and finds mdevs through sysfs.
        def create(address, kind, uuid=None):
            parent = hardware.nodedev_name(address)
            machine, = (m for m in self.machines.values()
                        if parent in m.parents)
            return machine.make_mdev(parent, kind, uuid).uuid

        def exists(path, real=os.path.exists):
            directory, _, uuid = str(path).rpartition('/')
            if directory != '/sys/bus/mdev/devices':
                return real(path)
            return any(uuid in m.mdevs and m.mdevs[uuid].active
                       for m in self.machines.values())
        self.patch('nova.privsep.libvirt.create_mdev', create)
        self.patch('os.path.exists', exists)

    def _track_work(self):
        self._running, self._finished = [], 0
        for owner, name in (
            (dispatcher.RPCDispatcher, 'dispatch'),
            (manager.ComputeManager, '_do_build_and_run_instance'),
            (manager.ComputeManager, '_do_live_migration'),
        ):
            self.useFixture(fixtures.MockPatchObject(
                owner, name, new=self._tracked(getattr(owner, name))))

    def _tracked(self, method):
        @functools.wraps(method)
        def tracked(*args, **kwargs):
            self._running.append(method)
            try:
                return method(*args, **kwargs)
            finally:
                self._finished += 1
                self._running.pop()
        return tracked

    def is_quiet(self):
        """No call is running, and none is waiting for the next poll."""
        finished = self._finished
        for _ in range(3):
            time.sleep(0.04)
            if self._running or finished != self._finished:
                return False
        return True

    # Hosts

    def machine(self, name, **devices):
        """A machine on which nova-compute is not running yet."""
        machine = hardware.Machine(
            name, 0x81 + len(self.machines), self.directory, **devices)
        libvirt.Connection(machine, self.machines)
        self.machines[name] = machine
        if machine.parents and not CONF.devices.enabled_mdev_types:
            self.offer_mdevs({hardware.TYPE_A: {}})
        return machine

    def offer_mdevs(self, types):
        """:param types: type -> the options of its [mdev_<type>] group."""
        self.flags(group='devices', enabled_mdev_types=list(types))
        nova.conf.devices.register_dynamic_opts(CONF)
        for kind, options in types.items():
            self.flags(group=f'mdev_{kind}', **options)

    def guard_options(self, **options):
        self.flags(group='pci_guard', **options)

    def _choose_driver(self, guarded):
        guarded = self.guarded if guarded is None else guarded
        self.flags(compute_driver=(
            'pci_guard.LibvirtDriver' if guarded else 'libvirt.LibvirtDriver'))

    def start(self, machine, guarded=None):
        self._choose_driver(guarded)
        self.start_compute(machine.name, connection=machine.connection)
        return machine

    def host(self, name='h1', guarded=None, **devices):
        return self.start(self.machine(name, **devices), guarded)

    def restart(self, machine, guarded=None):
        self._choose_driver(guarded)
        self.restart_compute_service(machine.name)

    def periodic(self, *machines, passes=1):
        for _ in range(passes):
            for name in [m.name for m in machines] or list(self.computes):
                self.computes[name].manager.update_available_resource(
                    self.context)
