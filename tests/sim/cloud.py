"""Drive the simulated cloud as its users do: through the REST API."""

import functools
import json
import os
import re
import threading
import time
import uuid as uuidlib

from nova import objects
from nova import version
from nova.api.openstack import common
from nova.tests.functional.api import client
from nova.virt.libvirt import driver

from tests.sim import oracle
from tests.sim import services

IMAGE = '155d900f-4e14-4e4c-a73d-069cbf4541e6'
GPU = {'pci_passthrough:alias': 'gpu:1'}
VGPU = {'resources:VGPU': '1'}
NUMA = {'hw:cpu_policy': 'dedicated'}
MOVING = ('queued', 'accepted', 'preparing', 'running', 'pre-migrating',
          'migrating', 'post-migrating', 'confirming', 'reverting')
NATIVE_THREADS = not threading.Lock.__module__.startswith('eventlet')
NOVA = int(version.version_string().split('.')[0])
MIGRATES_MDEVS = hasattr(
    driver.LibvirtDriver, 'check_source_migrate_data_at_dest')
DEFINES_MDEVS = hasattr(driver.LibvirtDriver, '_create_mdev')


def stock_fails(symptom, when=True):
    """Also run the test without the guard, where it must fail like this.

    :param symptom: a pattern for the failure's message.
    :param when: false on releases in which nova has mended it.
    """
    def mark(test):
        test.stock_symptom = symptom if when else None
        return test
    return mark


def _on_stock(test):
    @functools.wraps(test)
    def run(self):
        try:
            test(self)
        except Exception as exc:
            message = f'{type(exc).__name__}: {exc}'
            if not re.search(test.stock_symptom, message, re.S):
                raise
        else:
            self.fail('stock nova got this right')
    run.__name__ += '_fails_on_stock'
    return run


class Cloud(services.Services):
    # Set by a test that breaks the guard on purpose.
    expects_own_errors = False

    def __init_subclass__(cls):
        for test in list(vars(cls).values()):
            if getattr(test, 'stock_symptom', None):
                twin = _on_stock(test)
                twin.stock_symptom = None
                setattr(cls, twin.__name__, twin)

    def setUp(self):
        if self._testMethodName.endswith('_on_stock'):
            self.guarded = False
        super().setUp()
        self.names, self._interludes = {}, []
        self.addCleanup(self._assert_no_own_errors)

    def _assert_no_own_errors(self):
        if not self.expects_own_errors:
            self.assertEqual([], self.logged('The guard failed'))

    def logged(self, *words):
        return [line for line in self.stdlog.logger.output.splitlines()
                if all(word in line for word in words)]

    # Waiting

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError('the cloud did not come to rest')
            if self._interludes:
                work, finished = self._interludes.pop()
                try:
                    work()
                finally:
                    finished.append(True)
            time.sleep(0.02)

    def meanwhile(self, machine, event, work):
        """Pause the next such libvirt call while the test does something.

        The work runs on the test's thread: under eventlet, the call is on a
        native one, from which nothing else of nova's may be used.
        """
        def pause():
            finished = []
            self._interludes.append((work, finished))
            while not finished:
                time.sleep(0.02)
        machine.once(event, pause)

    def settle(self):
        self.until(lambda: self.is_quiet() and not self._has_work()
                   and not self._running)

    def _has_work(self):
        # From the database: polling the API would be most of a test's time.
        return objects.BuildRequestList.get_all(self.context) or any(
            instance.task_state or instance.vm_state == 'building'
            for instance in objects.InstanceList.get_all(self.context, [])
        ) or objects.MigrationList.get_by_filters(
            self.context, {'status': MOVING})

    # Servers

    def flavor(self, specs):
        """A new one each time, since a resize needs another flavor."""
        flavor = objects.Flavor(
            self.context, name=str(uuidlib.uuid4()), memory_mb=512, vcpus=1,
            root_gb=1, flavorid=str(uuidlib.uuid4()), extra_specs=dict(specs))
        flavor.create()
        return flavor.flavorid

    def port(self, whole_pf=False):
        number = len(self.neutron._ports) + 10
        body = dict(
            self.neutron.network_4_port_1, id=str(uuidlib.uuid4()),
            mac_address=f'b5:bc:2e:e7:{number // 256:02x}:{number % 256:02x}')
        if whole_pf:
            body.update({'binding:vnic_type': 'direct-physical',
                         'binding:vif_type': 'hostdev_physical'})
        return self.neutron.create_port({'port': body})['port']['id']

    def post(self, specs=(), host=None, ports=(), **more):
        name = f'vm{len(self.names) + 1}'
        body = {'name': name, 'imageRef': IMAGE,
                'flavorRef': self.flavor(specs),
                'networks': [{'port': port} for port in ports] or 'none',
                **more}
        if host:
            body['host'] = host.name
        server = self.api.post_server({'server': body})['id']
        self.names[server] = name
        # For rescue. The stubbed disk code would have made it.
        os.makedirs(os.path.join(services.CONF.instances_path, server),
                    exist_ok=True)
        return server

    def boot(self, *args, expect='ACTIVE', **kwargs):
        server = self.post(*args, **kwargs)
        self.expect(server, expect)
        return server

    def boot_finds_no_host(self, *args, **kwargs):
        """The scheduler says no, so that no build is even tried."""
        server = self.boot(*args, expect=None, **kwargs)
        outcome = self.outcome(server)
        self.assertIn('No valid host', outcome)
        self.delete(server)

    def show(self, server):
        return self.api.get_server(server)

    def outcome(self, server):
        shown = self.show(server)
        refused = [r for m in self.machines.values() for r in m.refused]
        return '; '.join(filter(None, [
            shown['status'], shown.get('fault', {}).get('message'), *refused]))

    def expect(self, server, status):
        self.settle()
        if status and self.show(server)['status'] != status:
            self.fail(f'{self.names[server]} is not {status} but '
                      f'{self.outcome(server)}')

    def where(self, server):
        return self.machines[self.show(server)['OS-EXT-SRV-ATTR:host']]

    def devices(self, server):
        """What the running guest has."""
        return sorted(self.where(server).domains[server].live)

    def act(self, server, action, body=None, expect='ACTIVE'):
        self.api.post_server_action(server, {action: body})
        self.expect(server, expect)

    def reboot(self, server, expect='ACTIVE'):
        self.act(server, 'reboot', {'type': 'HARD'}, expect)

    def rebuild(self, server, expect='ACTIVE'):
        self.act(server, 'rebuild', {'imageRef': IMAGE}, expect)

    def stop(self, server):
        self.act(server, 'os-stop', expect='SHUTOFF')

    def resize(self, server, specs, expect='VERIFY_RESIZE'):
        self.act(server, 'resize', {'flavorRef': self.flavor(specs)}, expect)

    def live_migrate(self, server, expect='ACTIVE'):
        self.act(server, 'os-migrateLive',
                 {'host': None, 'block_migration': 'auto'}, expect)

    def evacuate(self, server, expect='ACTIVE'):
        self.force_down(self.where(server))
        # Later microversions leave the server stopped.
        self.api.microversion = '2.88'
        try:
            self.act(server, 'evacuate', {}, expect)
        finally:
            self.api.microversion = self.microversion

    def delete(self, server):
        self.api.delete_server(server)
        self.settle()

    def delete_while_down(self, server):
        """The API drops the record, and the guest runs on."""
        machine = self.where(server)
        self.force_down(machine)
        self.delete(server)
        self.force_down(machine, False)

    def attach(self, server, port):
        """Say whether it worked."""
        try:
            self.api.attach_interface(
                server, {'interfaceAttachment': {'port_id': port}})
        except client.OpenStackApiException:
            return False
        finally:
            self.settle()
        return True

    def detach(self, server, port):
        self.api.detach_interface(server, port)
        self.settle()

    def delete_port(self, server, port):
        """In neutron, which then tells nova."""
        self.neutron.delete_port(port)
        self.api.create_server_external_events([{
            'name': 'network-vif-deleted', 'server_uuid': server,
            'tag': port}])
        self.settle()

    def force_down(self, machine, down=True):
        # Not through the API, which wants a restart after an evacuation.
        service = objects.Service.get_by_compute_host(
            self.context, machine.name)
        service.forced_down = down
        service.save()

    # The books

    def servers(self):
        """As the API would list them, at a fraction of its cost."""
        return [
            {'id': instance.uuid, 'name': instance.display_name,
             'status': common.status_from_state(instance.vm_state),
             'host': instance.host, 'specs': instance.flavor.extra_specs}
            for instance in objects.InstanceList.get_by_filters(
                self.context, {'deleted': False}, expected_attrs=['flavor'])]

    def node(self, machine):
        return objects.ComputeNode.get_by_host_and_nodename(
            self.context, machine.name, machine.name)

    def rows(self, machine):
        return {row.address: row
                for row in objects.PciDeviceList.get_by_compute_node(
                    self.context, self.node(machine).id)}

    def edit_row(self, machine, address, **values):
        """As SQL would. The tracker sees it after a restart."""
        row = self.rows(machine)[address]
        for field, value in values.items():
            setattr(row, field, value)
        row.save()

    def give_rows(self, server, addresses):
        """Surplus rows, as each rebuild once made them."""
        machine = self.where(server)
        own = self.rows(machine)[self.devices(server)[0]]
        for address in addresses:
            self.edit_row(machine, address, status='allocated',
                          instance_uuid=server, request_id=own.request_id)

    def pooled(self, machine):
        return sum(pool.count for pool in self.node(machine).pci_device_pools)

    def report(self, machine):
        return json.loads(self.node(machine).stats['pci_guard'])

    def providers(self):
        listed = self.placement.get('/resource_providers')
        return {p['uuid']: p['name']
                for p in listed.body['resource_providers']}

    def allocation(self, consumer):
        """Provider's name -> amount."""
        names = self.providers()
        found = self.placement.get(f'/allocations/{consumer}')
        return {names[uuid]: sum(share['resources'].values())
                for uuid, share in found.body['allocations'].items()}

    def set_reserved(self, name, amount):
        uuid, = (u for u, known in self.providers().items() if known == name)
        url = f'/resource_providers/{uuid}/inventories'
        body = self.placement.get(url).body
        for stock in body['inventories'].values():
            stock['reserved'] = amount
        self.assertEqual(
            200, self.placement.put(url, body, version='1.26').status)

    def vgpus_on_offer(self, resource_class='VGPU'):
        found = self.placement.get(
            f'/allocation_candidates?resources={resource_class}:1',
            version='1.29').body['provider_summaries']
        stocks = [s['resources'].get(resource_class) for s in found.values()]
        return sum(max(0, s['capacity'] - s['used']) for s in stocks if s)

    def assert_books_true(self, down=()):
        """The promise: all accounts agree after two periodic passes."""
        up = [m for m in self.machines.values() if m not in down]
        self.periodic(*up, passes=2)
        found = oracle.disagreements(self, up)
        if found:
            self.fail('; '.join(found))
