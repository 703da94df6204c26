"""What the guard assumes of nova's internals, so that a change is loud."""

import inspect
import threading
import types

from tests import sim  # noqa: F401  # isort: skip

from nova import utils
from nova.compute import claims
from nova.compute import manager
from nova.compute import resource_tracker
from nova.pci import manager as pci_manager
from nova.virt.libvirt import driver as stock
import testtools

from nova_pci_guard import compat
from nova_pci_guard.compute import driver
from nova_pci_guard.compute import ports
from nova_pci_guard.compute import tracker


def callers(cls, method):
    return {name for name, member in vars(cls).items()
            if inspect.isfunction(member)
            and f'self.{method}(' in inspect.getsource(member)}


class Seams(testtools.TestCase):

    def test_this_nova_is_supported(self):
        self.assertIsNone(driver.check_nova())

    def test_missing_or_changed_seam_is_named(self):
        class Tracker(resource_tracker.ResourceTracker):
            claim_pci_devices = None

            def _update(self, compute_node, context):
                pass

        error = self.assertRaises(
            compat.UnsupportedNova, compat.check_seams, stock.LibvirtDriver,
            Tracker, driver.libvirt_host.Host, driver.neutron.API)
        self.assertIn('Tracker.claim_pci_devices is missing', str(error))
        self.assertIn('Tracker._update takes (compute_node, context)',
                      str(error))

    def test_every_override_is_a_checked_seam(self):
        optional = {*compat.MDEV_RECOVERY, 'check_source_migrate_data_at_dest'}
        for ours, seams in (
            (driver.LibvirtDriver, compat.DRIVER_SEAMS),
            (tracker.GuardedResourceTracker, compat.TRACKER_SEAMS),
        ):
            overrides = {name for name in vars(ours)
                         if hasattr(ours.__base__, name)
                         and not name.startswith('__')}
            self.assertEqual(set(), overrides - set(seams) - optional)

    def test_every_path_that_writes_a_domain_is_leased(self):
        writers = callers(stock.LibvirtDriver, '_get_guest_xml')
        # It rebuilds the XML of a domain that is gone, to read its disks.
        writers.discard('_get_existing_domain_xml')
        writers |= callers(stock.LibvirtDriver, '_allocate_mdevs')
        self.assertIn('spawn', writers)
        self.assertEqual(set(), writers - set(vars(driver.LibvirtDriver)))

    def test_mdevs_reach_the_xml_by_keyword(self):
        for name in 'spawn', '_hard_reboot', 'finish_revert_migration':
            source = inspect.getsource(getattr(stock.LibvirtDriver, name))
            self.assertIn('mdevs=mdevs', source)

    def test_start_up_recovers_mdevs_through_a_known_method(self):
        self.assertTrue(any(
            'init_host' in callers(stock.LibvirtDriver, name)
            for name in compat.MDEV_RECOVERY))

    def test_every_pci_claim_goes_through_a_fenced_method(self):
        self.assertEqual(
            {'instance_claim', '_move_claim', 'claim_pci_devices'},
            callers(resource_tracker.ResourceTracker,
                    'pci_tracker.claim_instance'))

    def test_claim_aborts_through_its_own_attribute(self):
        aborted = []
        claim = object.__new__(claims.Claim)
        claim.abort = lambda: aborted.append(True)
        claim.__exit__(ValueError, ValueError(), None)
        self.assertEqual([True], aborted)

    def test_pci_tracker_keeps_the_parts_that_repairs_use(self):
        source = inspect.getsource(pci_manager.PciDevTracker)
        for name in 'pci_devs', 'stats', 'claims', 'allocations', 'dev_filter':
            self.assertRegex(source, rf'self\.{name}(: [^=]+)? =')


class Locks(testtools.TestCase):

    def test_our_lock_is_novas_and_is_re_entrant(self):
        stock_tracker = types.SimpleNamespace(tracked_instances=set(),
                                              disabled=lambda node: False)
        instance = {'uuid': 'a'}

        def take_novas_lock():
            resource_tracker.ResourceTracker.update_usage(
                stock_tracker, None, instance, 'node')

        rival = threading.Thread(target=take_novas_lock)

        @tracker._locked
        def while_held():
            take_novas_lock()
            rival.start()
            rival.join(0.3)
            return rival.is_alive()

        self.assertTrue(while_held())
        rival.join()

    def test_port_attach_shows_in_its_lock(self):
        self.assertEqual(2, inspect.getsource(manager).count(
            "'interface-%s-%s' % (instance.uuid, port_id)"))
        during = utils.synchronized('interface-a-b')(ports.is_being_changed)
        self.assertTrue(during('a', 'b'))
        self.assertFalse(ports.is_being_changed('a', 'b'))
