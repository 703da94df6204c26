"""A server's domain has exactly the mdevs that its allocation names."""

import unittest

from tests.sim import cloud
from tests.sim import machine as hardware
from tests.sim.cloud import VGPU
from tests.sim.cloud import stock_fails
from tests.sim.machine import TYPE_A
from tests.sim.machine import TYPE_B

NO_MDEV = r'has mdevs on \{\}'
needs_migration = unittest.skipUnless(
    cloud.MIGRATES_MDEVS, 'this nova cannot live migrate mdevs')


class Restarts(cloud.Cloud):

    def _revert_same_host_resize(self, specs):
        self.flags(allow_resize_to_same_host=True)
        self.guard_options(mdev_idle_seconds=0)
        self.host(parents=1, per_parent=2)
        server = self.boot(VGPU)
        before = self.devices(server)
        self.resize(server, specs)
        self.periodic(passes=2)
        self.act(server, 'revertResize')
        self.assert_books_true()
        return before, self.devices(server)

    @stock_fails(NO_MDEV)
    def test_revert_from_a_flavor_with_a_vgpu(self):
        self._revert_same_host_resize(VGPU)

    @stock_fails(NO_MDEV)
    def test_revert_from_a_flavor_without(self):
        self.assertEqual(*self._revert_same_host_resize({}))

    def test_revert_to_a_flavor_without(self):
        self.flags(allow_resize_to_same_host=True)
        self.host(parents=1)
        server = self.boot()
        self.resize(server, VGPU)
        self.act(server, 'revertResize')
        self.assertEqual([], self.devices(server))

    def _retry_failed_reboot(self, host, specs):
        server = self.boot(specs)
        host.fail_once('start')
        self.reboot(server, expect='ERROR')
        self.reboot(server)
        self.assert_books_true()

    @stock_fails(NO_MDEV)
    def test_failed_reboot_with_a_numbered_group(self):
        self._retry_failed_reboot(
            self.host(parents=1), {'resources1:VGPU': '1'})

    @stock_fails(NO_MDEV)
    def test_failed_reboot_with_a_custom_class(self):
        host = self.machine('h1', parents=1)
        self.offer_mdevs({TYPE_A: {
            'mdev_class': 'CUSTOM_BIG',
            'device_addresses': [hardware.address_of(host.parents[0])]}})
        self._retry_failed_reboot(
            self.start(host), {'resources:CUSTOM_BIG': '1'})

    def test_several_vgpus_of_several_types(self):
        host = self.machine('h1', parents=2, per_parent=2)
        first, second = map(hardware.address_of, host.parents)
        self.offer_mdevs({
            TYPE_A: {'device_addresses': [first]},
            TYPE_B: {'device_addresses': [second], 'mdev_class': 'CUSTOM_B'}})
        self.start(host)
        server = self.boot({'resources1:VGPU': '2', 'resources2:CUSTOM_B': '1',
                            'group_policy': 'none'})
        before = {u: host.mdevs[u].kind for u in self.devices(server)}
        self.assertEqual([TYPE_A, TYPE_A, TYPE_B], sorted(before.values()))
        self.stop(server)
        self._lose_mdevs(host)
        self.act(server, 'os-start')
        self.assertEqual(
            before, {u: host.mdevs[u].kind for u in self.devices(server)})
        self.assert_books_true()

    def _lose_mdevs(self, host):
        for mdev in host.mdevs.values():
            mdev.defined = False
        host.power_cycle()

    @stock_fails(r'not found|!= \[\]')
    def test_resume_after_the_mdev_was_lost(self):
        host = self.host(parents=1)
        server = self.boot(VGPU)
        before = self.devices(server)
        self.act(server, 'suspend', expect='SUSPENDED')
        self._lose_mdevs(host)
        self.act(server, 'resume')
        self.assertEqual(before, self.devices(server))

    def test_rescue_and_unrescue(self):
        self.guard_options(mdev_idle_seconds=0)
        host = self.host(parents=1)
        server = self.boot(VGPU)
        before = self.devices(server)
        self.stop(server)
        self._lose_mdevs(host)
        self.act(server, 'rescue', {}, expect='RESCUE')
        self.periodic(passes=2)
        self.assertEqual(before, self.devices(server))
        self.act(server, 'unrescue')
        self.assertEqual(before, self.devices(server))

    def test_start_fails_clearly_while_the_parent_is_away(self):
        host = self.host(parents=1)
        server = self.boot(VGPU)
        self._lose_mdevs(host)
        host.unplug(host.parents[0])
        self.reboot(server, expect='ERROR')
        self.assertIn(f'no vGPU can be had on {host.parents[0]}',
                      self.outcome(server))
        host.plug_back()
        self.reboot(server)
        self.assert_books_true()

    def test_server_that_lost_its_allocation_keeps_its_mdev(self):
        self.host(parents=1)
        server = self.boot(VGPU)
        before = self.devices(server)
        self.placement.delete(f'/allocations/{server}')
        self.reboot(server)
        self.assertEqual(before, self.devices(server))
        self.rebuild(server, expect='ERROR')
        self.assertIn('heal_allocations', self.outcome(server))


class Leases(cloud.Cloud):

    @stock_fails('is in use by driver QEMU|is in 2 domains')
    def test_boot_cannot_take_the_mdev_of_a_restarting_guest(self):
        host = self.host(parents=1, per_parent=2)
        first = self.boot(VGPU)
        before, others = self.devices(first), []

        def boot_another():
            others.append(self.post(VGPU))
            self.until(lambda: self.show(others[0])['status'] != 'BUILD')
        self.meanwhile(host, 'define', boot_another)
        self.reboot(first)
        self.assertEqual(before, self.devices(first))
        self.assert_books_true()

    @stock_fails('Device or resource busy')
    def test_mdev_that_an_unseen_process_holds_fails_only_one_build(self):
        host = self.host(parents=1, per_parent=2)
        host.strays.add(host.make_mdev(host.parents[0]).uuid)
        self.boot(VGPU, expect='ERROR')
        self.boot(VGPU)

    def test_sweep_spares_the_mdev_of_a_restarting_guest(self):
        self.guard_options(mdev_idle_seconds=0)
        host = self.host(parents=1)
        server = self.boot(VGPU)
        # With no allocation, the lease is all that protects it.
        self.placement.delete(f'/allocations/{server}')
        self.meanwhile(host, 'define', lambda: self.periodic(passes=3))
        self.reboot(server)

    @unittest.skipIf(cloud.NATIVE_THREADS, "nova's database fixtures "
                     'deadlock when API requests overlap builds')
    def test_twenty_concurrent_boots_and_deletes(self):
        self.guard_options(mdev_idle_seconds=0)
        self.flags(max_concurrent_builds=0, cpu_allocation_ratio=16)
        self.flags(group='quota', instances=-1, cores=-1)
        host = self.host(parents=1, per_parent=20)
        for wave in range(2):
            servers = [self.post(VGPU) for _ in range(10)]
            if wave:
                for server in list(self.names)[:10]:
                    self.api.delete_server(server)
            self.periodic()
            self.settle()
        given = [uuid for server in servers for uuid in self.devices(server)]
        self.assertEqual(10, len(set(given)))
        self.assert_books_true()
        self.assertEqual(set(given), set(host.mdevs))

    def test_twenty_servers_in_one_request(self):
        self.guard_options(mdev_idle_seconds=0)
        self.flags(max_concurrent_builds=0, cpu_allocation_ratio=16)
        self.flags(group='quota', instances=-1, cores=-1)
        host = self.host(parents=1, per_parent=20)
        self.boot(VGPU, min_count=20)
        servers = [server['id'] for server in self.api.get_servers()]
        self.assertEqual(20, len({self.devices(s)[0] for s in servers}))
        for server in servers:
            self.api.delete_server(server)
        self.settle()
        self.assert_books_true()
        self.assertEqual({}, host.mdevs)


class LiveMigration(cloud.Cloud):

    @needs_migration
    def test_mdev_moves_and_the_old_one_goes(self):
        self.guard_options(mdev_idle_seconds=0)
        source = self.host(parents=1)
        server = self.boot(VGPU)
        self.host('h2', parents=1)
        self.meanwhile(source, 'migrate', lambda: self.periodic(passes=3))
        self.live_migrate(server)
        self.assert_books_true()
        self.assertEqual({}, source.mdevs)

    @needs_migration
    @stock_fails('is in use by driver')
    def test_destination_restarts_and_builds_another(self):
        source = self.host(parents=1)
        server = self.boot(VGPU)
        target = self.host('h2', parents=1, per_parent=2)

        def restart_and_boot():
            self.restart(target)
            other = self.post(VGPU, host=target)
            self.until(lambda: self.show(other)['status'] != 'BUILD')
        self.meanwhile(source, 'migrate', restart_and_boot)
        self.live_migrate(server, expect=None)
        self.assertEqual([], target.refused)
        self.assertIs(target, self.where(server))
        self.assert_books_true()

    @needs_migration
    def test_failure_leaves_nothing_on_the_destination(self):
        self.guard_options(mdev_idle_seconds=0)
        source = self.host(parents=1)
        server = self.boot(VGPU)
        target = self.host('h2', parents=1)
        source.fail_once('migrate')
        self.live_migrate(server, expect=None)
        self.assert_books_true()
        self.assertEqual({}, target.mdevs)


class HostReboots(cloud.Cloud):

    def _stopped_guest(self, **devices):
        host = self.host(**devices)
        server = self.boot(VGPU)
        mdev = host.mdevs[self.devices(server)[0]]
        self.stop(server)
        return host, server, mdev

    def _move(self, host, mdev, parent):
        host.mdevs.pop(mdev.uuid, None)
        return host.make_mdev(parent, uuid=mdev.uuid)

    def _other_parent(self, host, mdev):
        parent, = set(host.parents) - {mdev.parent_name}
        return parent

    @stock_fails('but is allocated')
    def test_stopped_guest_starts_on_its_allocated_parent(self):
        host, server, mdev = self._stopped_guest(parents=2)
        self._move(host, mdev, self._other_parent(host, mdev))
        self.act(server, 'os-start')
        self.assert_books_true()
        self.assertEqual(mdev.parent_name,
                         host.mdevs[self.devices(server)[0]].parent_name)

    @stock_fails('but is allocated')
    def test_two_running_guests_on_each_others_full_parent(self):
        host = self.host(parents=2)
        self.boot(VGPU)
        self.boot(VGPU)
        first, second = host.mdevs.values()
        first.parent_name, second.parent_name = (
            second.parent_name, first.parent_name)
        starts = len(host.started)
        self.assert_books_true()
        self.assertEqual(starts, len(host.started))
        self.assertEqual(1, len(self.logged('POST', '/reshaper')))
        self.assertEqual(0, self.vgpus_on_offer())

    def test_allocation_is_not_moved_to_a_parent_with_other_traits(self):
        host = self.host(parents=2)
        server = self.boot(VGPU)
        before = self.allocation(server)
        mdev, = host.mdevs.values()
        mdev.parent_name = self._other_parent(host, mdev)
        provider, = (uuid for uuid, name in self.providers().items()
                     if name.endswith(mdev.parent_name))
        self._create_trait('CUSTOM_SLOW')
        self._set_provider_traits(provider, ['CUSTOM_SLOW'])
        self.periodic(passes=2)
        self.assertEqual(before, self.allocation(server))
        self.assertEqual(0, self.vgpus_on_offer())
        self.assertTrue(self.logged('different traits', 'reboot --hard'))
        self.reboot(server)
        self.assert_books_true()

    def test_guests_resume_before_the_first_audit(self):
        self.flags(resume_guests_state_on_host_boot=True)
        host = self.host(parents=2)
        server = self.boot(VGPU)
        before = self.devices(server)
        host.mdevs[before[0]].defined = False
        host.power_cycle()
        self.restart(host)
        self.assertEqual(before, self.devices(server))
        self.assert_books_true()

    def test_parents_that_appear_late(self):
        self.guard_options(mdev_idle_seconds=0)
        host, server, mdev = self._stopped_guest(parents=2)
        mdev.autostart = False
        host.power_cycle()
        for parent in host.parents:
            host.unplug(parent)
        self.restart(host)
        self.periodic(passes=2)
        self.assertEqual(0, self.vgpus_on_offer())
        self.assertEqual(2, self.report(host)['findings']['parent-not-ready'])
        host.plug_back()
        self.periodic()
        self.assertTrue(host.mdevs[mdev.uuid].active)
        self.assertEqual(1, self.vgpus_on_offer())
        self.act(server, 'os-start')
        self.assert_books_true()

    @stock_fails('Unable to create mediated', when=cloud.DEFINES_MDEVS)
    def test_mdev_that_will_not_start_stops_nothing(self):
        host, server, mdev = self._stopped_guest(parents=1, per_parent=2)
        mdev.defined, mdev.autostart, mdev.broken = True, False, True
        host.power_cycle()
        self.restart(host)
        self.assertTrue(self.logged(
            'Could not bring back', 'Unable to create mediated device'))
        self.boot(VGPU)
        self.act(server, 'os-start')
        self.assert_books_true()

    def test_missing_mdevctl_is_named(self):
        host = self.host(parents=1)
        host.fail_once('create mdev', 'Cannot find mdevctl in path')
        self.boot(VGPU, expect='ERROR')
        self.assertTrue(self.logged('Cannot use mdev', 'Cannot find mdevctl'))
        self.boot(VGPU)
