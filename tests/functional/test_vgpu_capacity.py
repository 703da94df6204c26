"""Placement offers the vGPUs that a host can really give."""

import pathlib

from nova_pci_guard import compat
from tests.sim import cloud
from tests.sim import libvirt
from tests.sim import machine as hardware
from tests.sim.cloud import VGPU
from tests.sim.cloud import stock_fails
from tests.sim.machine import TYPE_A
from tests.sim.machine import TYPE_B

SAMPLES = pathlib.Path(__file__).parents[1] / 'samples'


class Reservations(cloud.Cloud):

    @stock_fails('Exceeded maximum number of retries')
    def test_server_deleted_while_its_compute_is_down(self):
        host = self.host(parents=1)
        server = self.boot(VGPU)
        self.delete_while_down(server)
        self.periodic()
        self.boot_finds_no_host(VGPU)
        orphan = host.domains[server]
        orphan.destroy()
        orphan.undefine()
        self.periodic()
        self.boot(VGPU)

    def test_failed_build_reserves_at_once(self):
        host = self.host(parents=1)
        host.connection.foreign_domain(host.make_mdev(host.parents[0]).uuid)
        self.boot(VGPU, expect='ERROR')
        self.assertEqual(0, self.vgpus_on_offer())

    def test_filter_skips_a_taken_provider_that_placement_still_offers(self):
        if not compat.has_allocation_candidates():
            self.skipTest('this nova shows no candidates to filters')
        host = self.host(parents=3)
        host.connection.foreign_domain(
            *(host.make_mdev(parent).uuid for parent in host.parents[::2]))
        self.periodic()
        for parent in host.parents:
            self.set_reserved(f'h1_{parent}', 0)
        self.assertIn(f'h1_{host.parents[1]}',
                      self.allocation(self.boot(VGPU)))

    def test_mdev_of_another_type(self):
        self.guard_options(mdev_idle_seconds=0, mdev_cleanup='all')
        host = self.host(parents=2, per_parent=2)
        other = host.make_mdev(host.parents[0], TYPE_B)
        self.periodic(passes=2)
        self.assertEqual(2, self.vgpus_on_offer())
        self.assertEqual({'mdev-other-type': 1}, self.report(host)['findings'])
        other.destroy()
        self.periodic()
        self.assertEqual(4, self.vgpus_on_offer())

    @stock_fails('2 != 3')
    def test_definition_alone_is_no_capacity(self):
        host = self.host(parents=1, per_parent=2)
        mdev = host.make_mdev(host.parents[0])
        mdev.defined = True
        mdev.destroy()
        self.periodic()
        self.assertEqual(2, self.vgpus_on_offer())

    @stock_fails('AttributeError|1 != 0')
    def test_unconfigured_parent_that_is_not_pci(self):
        host = self.host(parents=1)
        host.other_parents['mtty_mtty'] = (
            SAMPLES / 'nodedev-mtty.xml').read_text()
        self.computes['h1'].manager.rt.update_available_resource(
            self.context, 'h1')
        self.boot(VGPU)


class SriovCards(cloud.Cloud):

    @stock_fails('8 != 32')
    def test_two_cards_offer_what_they_hold_and_a_burst_succeeds(self):
        self.flags(max_concurrent_builds=0)
        self.host(cards=2, card_vfs=16, per_card=4)
        self.assertEqual(8, self.vgpus_on_offer())
        # A filter can spread one request only if it sees the candidates.
        at_once = 8 if compat.has_allocation_candidates() else 1
        for _ in range(8 // at_once):
            self.boot(VGPU, min_count=at_once)
        self.assertEqual(['ACTIVE'] * 8, [s['status'] for s in self.servers()])
        self.assertEqual(0, self.vgpus_on_offer())
        self.assert_books_true()

    def test_operators_mdevs_are_the_ones_offered_and_reused(self):
        host = self.host(cards=1)
        made = {host.make_mdev(parent).uuid for parent in host.parents[3:5]}
        self.periodic()
        self.assertEqual(2, self.vgpus_on_offer())
        self.assertEqual(
            made, {self.devices(self.boot(VGPU))[0] for _ in range(2)})

    def test_limit_from_the_option(self):
        self.guard_options(mdev_card_limits={TYPE_A: 2})
        self.host(cards=1, states_limit=False)
        self.assertEqual(2, self.vgpus_on_offer())

    def test_idle_mdevs_stay_while_the_limit_is_unknown(self):
        self.guard_options(mdev_idle_seconds=0)
        host = self.host(cards=1, states_limit=False)
        for server in self.boot(VGPU), self.boot(VGPU):
            self.delete(server)
        self.periodic(passes=3)
        self.assertEqual(2, len(host.mdevs))
        self.assertEqual(2, self.vgpus_on_offer())


class Cleanup(cloud.Cloud):

    def setUp(self):
        super().setUp()
        self.guard_options(mdev_idle_seconds=0)

    @stock_fails('MismatchError: .*Mdev object')
    def test_after_resize_shelve_and_a_failed_spawn(self):
        self.flags(allow_resize_to_same_host=True, shelved_offload_time=0)
        host = self.host(parents=1, per_parent=3)
        resized, shelved = self.boot(VGPU), self.boot(VGPU)
        host.fail_once('start')
        self.boot(VGPU, expect='ERROR')
        self.resize(resized, {})
        self.act(resized, 'confirmResize')
        self.act(shelved, 'shelve', expect='SHELVED_OFFLOADED')
        self.assert_books_true()
        self.assertEqual({}, host.mdevs)

    def test_only_our_idle_mdevs_go_by_default(self):
        host = self.host(parents=1, per_parent=4)
        kept, deleted = self.boot(VGPU), self.boot(VGPU)
        operators = host.make_mdev(host.parents[0])
        self.delete(deleted)
        self.stop(kept)
        self.periodic(passes=2)
        self.assertEqual({operators.uuid, *host.domains[kept].config},
                         set(host.mdevs))
        self.guard_options(mdev_cleanup='all')
        self.periodic(passes=2)
        self.assertEqual(set(host.domains[kept].config), set(host.mdevs))

    def test_grace_period_off_and_ignore_each_keep_it(self):
        host = self.host(parents=1)
        self.delete(self.boot(VGPU))
        plain = {'mdev_idle_seconds': 0, 'mdev_cleanup': 'owned', 'ignore': []}
        for keeping in ({'mdev_idle_seconds': 300}, {'mdev_cleanup': 'off'},
                        {'ignore': ['mdev-idle']}):
            self.guard_options(**{**plain, **keeping})
            self.periodic(passes=3)
            self.assertEqual(1, len(host.mdevs), keeping)
        self.guard_options(**plain)
        self.periodic(passes=2)
        self.assertEqual({}, host.mdevs)

    @stock_fails('No valid host')
    def test_leftover_does_not_block_a_change_of_type(self):
        self.guard_options(mdev_idle_seconds=300)
        host = self.host(parents=1)
        self.delete(self.boot(VGPU))
        self.offer_mdevs({TYPE_B: {}})
        self.restart(host)
        server = self.boot(VGPU)
        self.assertEqual(TYPE_B, host.mdevs[self.devices(server)[0]].kind)

    def test_mdevs_on_a_parent_that_nova_does_not_offer_are_untouched(self):
        # As Cyborg's are.
        self.guard_options(mdev_cleanup='all')
        host = self.machine('h1', parents=2, per_parent=2)
        self.offer_mdevs({
            TYPE_A: {'device_addresses': [
                hardware.address_of(host.parents[0])]},
            TYPE_B: {'device_addresses': ['0000:01:00.0']}})
        idle, used = (host.make_mdev(host.parents[1]) for _ in range(2))
        self.start(host)
        server = self.boot(VGPU)
        host.domains[server].attachDeviceFlags(
            libvirt.hostdev(used.uuid), 0)
        self.periodic(passes=2)
        self.reboot(server)
        self.assertIn(used.uuid, self.devices(server))
        self.assertTrue(idle.active)

    def test_removal_cut_off_before_the_undefine_is_finished(self):
        host = self.host(parents=1)
        self.delete(self.boot(VGPU))
        mdev, = host.mdevs.values()
        mdev.defined = True
        host.fail_once('undefine mdev')
        self.periodic(passes=2)
        self.assertEqual((False, True), (mdev.active, mdev.defined))
        self.restart(host)
        self.periodic(passes=2)
        self.assertEqual({}, host.mdevs)

    def test_mdev_is_on_record_before_it_exists(self):
        host = self.host(parents=1)
        state = pathlib.Path(self.directory, 'pci_guard', 'h1.json')
        recorded = []
        host.once('create mdev', lambda: recorded.append(state.read_text()))
        server = self.boot(VGPU)
        uuid, = self.devices(server)
        self.assertIn(uuid, recorded[0])
        self.delete(server)
        self.restart(host)
        self.periodic(passes=2)
        self.assertEqual({}, host.mdevs)
        self.assertNotIn(uuid, state.read_text())
