"""No move and no failed operation leaks or loses a device."""

from unittest import mock

from neutronclient.common import exceptions as neutron_errors
from nova import exception
from nova import objects
from nova.virt.libvirt import driver

from tests.sim import cloud
from tests.sim import libvirt
from tests.sim.cloud import GPU
from tests.sim.cloud import VGPU
from tests.sim.cloud import stock_fails

ELSEWHERE = r'is (allocated|claimed) to vm1'
SURPLUS = r'asks for \d PCI devices, has rows'


def source_fails():
    return mock.patch.object(
        driver.LibvirtDriver, 'migrate_disk_and_power_off',
        side_effect=exception.NovaException('injected copy failure'))


class Moves(cloud.Cloud):

    @stock_fails('KeyError|not found')
    def test_evacuated_server_restarts_while_its_old_host_is_down(self):
        source = self.host(gpus=1)
        server = self.boot(GPU)
        target = self.host('h2', gpus=1)
        self.evacuate(server)
        self.reboot(server)
        self.rebuild(server)
        self.act(server, 'suspend', expect='SUSPENDED')
        self.act(server, 'resume')
        self.assertEqual(target.gpus, self.devices(server))
        self.assert_books_true(down=[source])

    def test_revertible_resize_keeps_both_hosts_devices(self):
        source = self.host(gpus=1, vfs=1, parents=1)
        server = self.boot({**GPU, **VGPU}, ports=[self.port()])
        before = self.devices(server)
        self.host('h2', gpus=1, vfs=1, parents=1)
        self.act(server, 'migrate', expect='VERIFY_RESIZE')
        self.periodic(passes=3)
        self.assertEqual({}, self.report(source)['findings'])
        self.act(server, 'revertResize')
        self.assertEqual(before, self.devices(server))
        self.assert_books_true()

    @stock_fails(SURPLUS)
    def test_port_deleted_in_neutron(self):
        host = self.host(vfs=1)
        port = self.port()
        server = self.boot(ports=[port])
        self.delete_port(server, port)
        self.assert_books_true()
        self.assertEqual([], objects.Instance.get_by_uuid(
            self.context, server).pci_requests.requests)
        self.boot(ports=[self.port()], host=host)


class MovesInPlacement(cloud.Cloud):
    pci_in_placement = True

    def _move(self, move, down=()):
        source = self.host(gpus=1)
        server = self.boot(GPU)
        target = self.host('h2', gpus=3)
        for address in target.gpus[::2]:
            self.set_reserved(f'h2_{address}', 1)
        move(server)
        self.assertEqual([target.gpus[1]], self.devices(server))
        self.assert_books_true(down=[source] if down else [])

    @stock_fails('but ERROR|but ACTIVE|!=')
    def test_cold_migration_claims_what_placement_allocated(self):
        def migrate(server):
            self.act(server, 'migrate', expect='VERIFY_RESIZE')
            self.act(server, 'confirmResize')
        self._move(migrate)

    @stock_fails('but ERROR|!=')
    def test_evacuation_claims_what_placement_allocated(self):
        self._move(self.evacuate, down=True)

    def test_same_host_resize(self):
        self.flags(allow_resize_to_same_host=True)
        self.host(gpus=4)
        server = self.boot(GPU)
        self.resize(server, {'pci_passthrough:alias': 'gpu:2'})
        self.act(server, 'confirmResize')
        self.assert_books_true()

    @stock_fails(SURPLUS)
    def test_surplus_rows_go_with_their_allocations(self):
        host = self.host(gpus=3)
        server = self.boot(GPU)
        self.give_rows(server, set(host.gpus) - set(self.devices(server)))
        self.restart(host)
        self.assert_books_true()
        self.boot({'pci_passthrough:alias': 'gpu:2'})


class FailedOperations(cloud.Cloud):

    @stock_fails(ELSEWHERE)
    def test_resize_fails_on_the_source(self):
        self.host(gpus=1)
        server = self.boot(GPU)
        self.host('h2', gpus=1)
        with source_fails():
            self.act(server, 'migrate', expect='ERROR')
        self.assert_books_true()
        self.reboot(server)

    @stock_fails(ELSEWHERE)
    def test_resize_fails_when_the_guest_starts(self):
        source = self.host(gpus=1, parents=1)
        server = self.boot({**GPU, **VGPU})
        self.host('h2', gpus=1, parents=1).fail_once('start')
        self.act(server, 'migrate', expect='ERROR')
        self.assert_books_true()
        self.reboot(server)
        self.boot({**GPU, **VGPU}, host=source)
        self.assert_books_true()

    @stock_fails(SURPLUS)
    def test_same_host_resize_fails_either_way(self):
        self.flags(allow_resize_to_same_host=True)
        host = self.host(gpus=2)
        server = self.boot(GPU)
        with source_fails():
            self.resize(server, GPU, expect='ERROR')
        self.assert_books_true()
        self.reboot(server)
        host.fail_once('start')
        self.resize(server, GPU, expect='ERROR')
        self.assert_books_true()
        self.reboot(server)
        self.assert_books_true()

    @stock_fails(r'has \[\] in its persistent XML')
    def test_rebuild_after_a_failed_resize(self):
        self.flags(allow_resize_to_same_host=True)
        self.host(gpus=2)
        server = self.boot(GPU)
        with source_fails():
            self.resize(server, {}, expect='ERROR')
        self.periodic(passes=2)
        self.rebuild(server)
        self.assert_books_true()

    @stock_fails(SURPLUS)
    def test_resize_to_other_devices_fails_and_the_old_flavor_returns(self):
        self.flags(allow_resize_to_same_host=True)
        host = self.host(gpus=3)
        server = self.boot(GPU)
        for specs in {'pci_passthrough:alias': 'gpu:2'}, {}:
            host.fail_once('start')
            self.resize(server, specs, expect='ERROR')
            self.assert_books_true()
            self.reboot(server)
        self.assert_books_true()

    def test_failed_resize_that_lost_its_vgpu_allocation_is_reported(self):
        self.flags(allow_resize_to_same_host=True)
        host = self.host(parents=1)
        server = self.boot(VGPU)
        self.periodic()
        host.fail_once('define')
        self.resize(server, {}, expect='ERROR')
        self.periodic(passes=2)
        self.assertTrue(self.logged('flavor-mismatch', 'server resize'))

    def test_resume_that_could_not_attach_is_reported(self):
        host = self.host(gpus=1)
        server = self.boot(GPU)
        self.act(server, 'suspend', expect='SUSPENDED')
        host.fail_once('attach')
        self.act(server, 'resume', expect='ERROR')
        self.periodic()
        self.assertTrue(self.logged('server-short', 'reboot --hard'))
        self.reboot(server)
        self.assert_books_true()

    @stock_fails(r'has \[\] in its persistent XML')
    def test_resume_puts_the_port_back_in_the_definition(self):
        self.host(vfs=1)
        server = self.boot(ports=[self.port()])
        self.act(server, 'suspend', expect='SUSPENDED')
        self.act(server, 'resume')
        self.assert_books_true()

    @stock_fails('has no allocation on its host')
    def test_rebuild_fails(self):
        host = self.host(gpus=1, parents=1)
        server = self.boot({**GPU, **VGPU})
        host.fail_once('start')
        self.rebuild(server, expect='ERROR')
        self.rebuild(server)
        self.assert_books_true()

    def test_server_without_devices_is_left_to_nova(self):
        allocations = []
        for name, guarded in ('h1', True), ('h2', False):
            host = self.host(name, guarded=guarded)
            server = self.boot(host=host)
            host.fail_once('start')
            self.rebuild(server, expect='ERROR')
            allocations.append(bool(self.allocation(server)))
        self.assertEqual(*allocations)

    def _fail_attach(self, server, port):
        with mock.patch.object(
                self.neutron, 'update_port',
                side_effect=neutron_errors.ServiceUnavailable()):
            self.assertFalse(self.attach(server, port))

    @stock_fails('but ERROR|is claimed to vm1')
    def test_attach_fails_in_neutron_and_is_retried(self):
        self.host(vfs=2)
        server, port = self.boot(), self.port()
        self._fail_attach(server, port)
        self.assertTrue(self.attach(server, port))
        self.reboot(server)
        self.assert_books_true()

    def test_neutron_error_in_a_build_is_not_swallowed(self):
        self.host(vfs=1)
        with mock.patch.object(
                self.neutron, 'update_port',
                side_effect=neutron_errors.ServiceUnavailable()):
            self.boot(ports=[self.port()], expect='ERROR')
        self.assert_books_true()

    def test_slow_attach_is_not_taken_for_a_leak(self):
        self.host(vfs=1)
        server, port = self.boot(), self.port()
        update_port = self.neutron.update_port

        def slowly(*args, **kwargs):
            self.periodic(passes=3)
            return update_port(*args, **kwargs)
        with mock.patch.object(self.neutron, 'update_port', slowly):
            self.assertTrue(self.attach(server, port))
        self.assertEqual([], self.logged('Repaired'))

    @stock_fails(ELSEWHERE)
    def test_live_migration_fails(self):
        source = self.host(vfs=1)
        server = self.boot(ports=[self.port()])
        self.host('h2', vfs=1)
        source.fail_once('migrate')
        self.live_migrate(server, expect=None)
        self.assert_books_true()

    @stock_fails('has ports bound to')
    def test_evacuation_fails(self):
        source = self.host(vfs=1)
        server = self.boot(ports=[self.port()])
        target = self.host('h2', vfs=1)
        target.fail_once('start')
        self.evacuate(server, expect='ERROR')
        self.force_down(source, False)
        self.assert_books_true()
        self.reboot(server)
        self.assertEqual(source.vfs, self.devices(server))

    @stock_fails('1 != 0', when=cloud.NOVA >= 34)
    def test_failed_evacuation_frees_the_destination_at_once(self):
        self.host(gpus=1)
        server = self.boot(GPU)
        target = self.host('h2', gpus=1)
        target.fail_once('start')
        self.evacuate(server, expect='ERROR')
        self.assertEqual(1, self.pooled(target))

    @stock_fails(r'has \[\] in its persistent XML')
    def test_detach_fails(self):
        host = self.host(vfs=1)
        port = self.port()
        server = self.boot(ports=[port])
        host.fail_once('detach')
        self.detach(server, port)
        self.assert_books_true()
        self.detach(server, port)
        self.assertEqual([], self.devices(server))
        self.assert_books_true()

    def test_aborted_move_claim_restores_the_callers_object(self):
        host = self.host(gpus=2)
        server = self.boot(GPU)
        instance = objects.Instance.get_by_uuid(
            self.context, server,
            expected_attrs=['pci_devices', 'migration_context', 'flavor'])
        migration = objects.Migration(
            self.context, instance_uuid=server, migration_type='resize',
            status='pre-migrating', source_compute='h1', source_node='h1',
            dest_compute_id=self.node(host).id,
            old_instance_type_id=instance.flavor.id,
            new_instance_type_id=instance.flavor.id)
        migration.create()
        claim = self.computes['h1'].manager.rt.resize_claim(
            self.context, instance, instance.flavor, 'h1', migration, {})
        self.assertEqual(0, self.pooled(host))
        claim.abort()
        self.assertEqual(1, self.pooled(host))
        self.assertEqual(self.devices(server),
                         [device.address for device in instance.pci_devices])


class OldDamage(cloud.Cloud):
    """What a host gathered before the guard was installed."""

    def _install(self, host):
        self.restart(host)
        starts = len(host.started)
        self.assert_books_true()
        self.assertEqual(starts, len(host.started))

    @stock_fails(SURPLUS)
    def test_guest_runs_on_a_device_whose_row_is_available(self):
        host = self.host(guarded=False, gpus=1, vfs=1)
        server = self.boot(GPU, ports=[self.port()])
        for address in self.devices(server):
            self.edit_row(host, address, status='available',
                          instance_uuid=None, request_id=None)
        self._install(host)
        self.delete(server)
        self.assertEqual(3, self.pooled(host))

    @stock_fails('in its persistent XML')
    def test_guest_runs_on_another_device_than_its_row(self):
        host = self.host(guarded=False, gpus=2)
        server = self.boot(GPU)
        used, = self.devices(server)
        self.give_rows(server, set(host.gpus) - {used})
        self.edit_row(host, used, status='available', instance_uuid=None)
        self._install(host)

    def test_surplus_in_a_running_guest_waits_for_its_reboot(self):
        host = self.host(guarded=False, gpus=3)
        server = self.boot(GPU)
        self.give_rows(server, set(host.gpus) - set(self.devices(server)))
        self.reboot(server)
        self.restart(host)
        self.periodic(passes=3)
        self.assertEqual(host.gpus, self.devices(server))
        self.assertEqual(0, self.pooled(host))
        self.assertEqual(2, len(self.logged(
            'pci-surplus', f'openstack server reboot --hard {server}')))
        self.act(server, 'suspend', expect='SUSPENDED')
        self.act(server, 'resume')
        self.reboot(server)
        self.assert_books_true()

    def test_repair_needs_two_audits_and_is_capped(self):
        self.guard_options(max_repairs_per_pass=2)
        host = self.host(guarded=False, gpus=4)
        server = self.boot(GPU)
        self.give_rows(server, set(host.gpus) - set(self.devices(server)))
        self.restart(host)
        pooled = [self.pooled(host)]
        for _ in range(2):
            self.periodic()
            pooled.append(self.pooled(host))
        self.assertEqual([0, 2, 3], pooled)

    def test_device_attached_by_hand_is_withheld_not_adopted(self):
        host = self.host(gpus=2)
        server = self.boot(GPU)
        extra, = set(host.gpus) - set(self.devices(server))
        host.domains[server].attachDeviceFlags(libvirt.hostdev(extra), 0)
        self.periodic(passes=3)
        self.assertEqual('available', self.rows(host)[extra].status)
        self.assertEqual({'pci-held': 1}, self.report(host)['findings'])
