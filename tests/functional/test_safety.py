"""Observe mode, outside failures, the guard's own errors, and removal."""

import pathlib
import threading
from unittest import mock

from keystoneauth1 import exceptions as keystone_errors

from tests.sim import cloud
from tests.sim.cloud import GPU
from tests.sim.cloud import VGPU


class Troubled(cloud.Cloud):

    def troubled_host(self):
        """A held GPU, a surplus row, a held vGPU and an idle mdev."""
        self.guard_options(mdev_idle_seconds=0, mdev_cleanup='all')
        host = self.host(guarded=False, gpus=4, parents=1, per_parent=3)
        server = self.boot(GPU)
        held, surplus, _ = sorted(set(host.gpus) - set(self.devices(server)))
        self.give_rows(server, [surplus])
        self.holder = host.connection.foreign_domain(
            held, host.make_mdev(host.parents[0]).uuid)
        host.make_mdev(host.parents[0])
        return host

    def books(self, host):
        return (self.pooled(host), self.vgpus_on_offer(), len(host.mdevs),
                sum(r.status == 'allocated' for r in self.rows(host).values()))


UNTOUCHED, HOLDING, REPAIRED = (2, 3, 2, 2), (1, 2, 2, 2), (2, 2, 1, 1)
FOUND = {'pci-held': 1, 'pci-surplus': 1, 'mdev-unallocated': 1,
         'mdev-idle': 1}


class Modes(Troubled):

    def test_observe_to_enforce_and_back(self):
        host = self.troubled_host()
        self.guard_options(mode='observe')
        self.restart(host)
        self.periodic(passes=3)
        self.assertEqual(FOUND, self.report(host)['findings'])
        self.assertEqual(UNTOUCHED, self.books(host))
        self.assertFalse(pathlib.Path(self.directory, 'pci_guard').exists())

        self.guard_options(mode='enforce')
        self.restart(host)
        self.assertEqual(HOLDING, self.books(host))
        self.periodic()
        self.assertEqual(REPAIRED, self.books(host))

        self.guard_options(mode='observe')
        self.restart(host)
        self.assertEqual((3, 3, 1, 1), self.books(host))

    def test_ignored_codes_are_reported_only(self):
        host = self.troubled_host()
        self.guard_options(ignore=list(FOUND))
        self.restart(host)
        self.periodic(passes=3)
        self.assertEqual(FOUND, self.report(host)['findings'])
        self.assertEqual(UNTOUCHED, self.books(host))

    def test_removal_leaves_full_capacity_and_no_trace(self):
        host = self.troubled_host()
        self.restart(host)
        self.periodic(passes=2)
        self.assertEqual(REPAIRED, self.books(host))
        self.holder.destroy()
        self.holder.undefine()
        self.restart(host, guarded=False)
        self.assertNotIn('pci_guard', self.node(host).stats)
        self.assertEqual({'available', 'allocated'},
                         {row.status for row in self.rows(host).values()})
        self.boot({'pci_passthrough:alias': 'gpu:3', 'resources:VGPU': '3'})
        self.assert_books_true()

    def test_report_names_no_server_and_no_domain(self):
        host = self.troubled_host()
        self.restart(host)
        text = self.node(host).stats['pci_guard']
        for name in ['foreign', *self.names]:
            self.assertNotIn(name, text)


class OutsideFailures(Troubled):

    def _holds_and_costs_no_build(self, host, cause):
        self.periodic(passes=3)
        self.assertTrue(self.report(host)['degraded'])
        self.assertTrue(self.logged('source-unreadable', cause))
        self.assertEqual(HOLDING, self.books(host))
        self.boot({**GPU, **VGPU})
        self.assertEqual([], host.refused)

    def test_libvirt_error(self):
        host = self.troubled_host()
        self.restart(host)
        # Nova's own periodic task needs listAllDomains, and would not run.
        host.outage.add('listAllDevices')
        self._holds_and_costs_no_build(host, 'Broken pipe')
        host.outage.clear()
        self.periodic(passes=2)
        self.assertFalse(self.report(host)['degraded'])

    def test_libvirt_error_at_a_claim(self):
        host = self.host(gpus=3)
        host.connection.foreign_domain(*host.gpus[::2])
        self.periodic()
        host.outage.add('listAllDomains')
        self.assertEqual([host.gpus[1]], self.devices(self.boot(GPU)))

    def test_unparsable_domain(self):
        host = self.troubled_host()
        self.restart(host)
        self.holder.garbled = True
        self._holds_and_costs_no_build(host, 'domain foreign')

    def test_damaged_state_file_is_left_as_it_is(self):
        host = self.troubled_host()
        self.restart(host)
        state = pathlib.Path(self.directory, 'pci_guard', 'h1.json')
        state.parent.mkdir(exist_ok=True)
        state.write_text('{"version": 1, "owned"')
        self._holds_and_costs_no_build(host, str(state))
        self.boot(VGPU)
        self.assertEqual('{"version": 1, "owned"', state.read_text())

    def test_placement_outage(self):
        host = self.troubled_host()
        self.restart(host)
        client = self.computes['h1'].manager.reportclient
        with mock.patch.object(
                client, 'get', side_effect=keystone_errors.ConnectFailure):
            self.periodic(passes=3)
        self.assertEqual(HOLDING, self.books(host))
        self.assertTrue(self.logged('source-unreadable', 'ConnectFailure'))


class OwnErrors(cloud.Cloud):
    expects_own_errors = True

    def test_own_error_fails_no_operation(self):
        host = self.host(gpus=1, parents=1)
        # No outside failure gets this far, so the fault has to be planted.
        for name in ('holds.find', 'ledger.find', 'vgpus.candidates',
                     'capacity.inventories', 'entitlement.for_flavor'):
            self.patch(f'nova_pci_guard.core.{name}',
                       mock.Mock(side_effect=ZeroDivisionError))
        self.periodic()
        server = self.boot({**GPU, **VGPU})
        self.reboot(server)
        self.assert_books_true()
        self.assertTrue(self.report(host)['degraded'])


class Cost(cloud.Cloud):

    def test_server_without_devices_makes_no_extra_libvirt_call(self):
        calls = []
        for name, guarded in ('h1', False), ('h2', True):
            host = self.host(name, guarded, gpus=2, vfs=2, parents=1)
            self.boot({**GPU, **VGPU}, host=host)
            self.periodic(host)
            host.calls.clear()
            self.delete(self.boot(host=host))
            calls.append(dict(host.calls))
        self.assertEqual(*calls)

    def test_scan_does_not_block_the_eventlet_hub(self):
        if cloud.NATIVE_THREADS:
            self.skipTest('nova is on native threads')
        host = self.host(gpus=1, parents=1)
        host.connection.foreign_domain(host.make_mdev(host.parents[0]).uuid)
        host.threads.clear()
        self.computes['h1'].driver.guard.scanner.everything()
        self.assertTrue(host.threads)
        self.assertNotIn(threading.get_native_id(), host.threads)


class MixedFleets(cloud.Cloud):

    def test_migration_both_ways_between_guarded_and_stock(self):
        devices = {'gpus': 1, 'vfs': 1, 'parents': 1}
        guarded = self.host(**devices)
        server = self.boot({**GPU, **VGPU}, ports=[self.port()])
        stock = self.host('h2', guarded=False, **devices)
        for target in stock, guarded:
            self.act(server, 'migrate', expect='VERIFY_RESIZE')
            self.act(server, 'confirmResize')
            self.assertIs(target, self.where(server))
            self.assert_books_true()


class StockFilter(cloud.Cloud):
    guarded_scheduler = False

    def test_guarded_compute_still_keeps_builds_off_held_devices(self):
        host = self.host(gpus=1, parents=1)
        host.connection.foreign_domain(
            *host.gpus, host.make_mdev(host.parents[0]).uuid)
        self.periodic()
        self.boot_finds_no_host(GPU)
        self.boot_finds_no_host(VGPU)
