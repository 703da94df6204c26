"""The libvirt driver's seams. Each override ends in nova's own method."""

from __future__ import annotations

import contextlib
import functools
from typing import Any
from typing import ContextManager

from nova import exception
from nova.compute import resource_tracker
import nova.conf
from nova.network import neutron
from nova.virt.libvirt import driver
from nova.virt.libvirt import host as libvirt_host
from oslo_log import log as logging
from oslo_utils import excutils
from oslo_utils import uuidutils

import nova_pci_guard
from nova_pci_guard import compat
from nova_pci_guard import conf
from nova_pci_guard.compute import guard as guard_api
from nova_pci_guard.compute import guest_mdevs
from nova_pci_guard.compute import guest_pci
from nova_pci_guard.compute import tracker
from nova_pci_guard.host import hypervisor

LOG = logging.getLogger(__name__)
CONF = nova.conf.CONF
conf.register(CONF)


def check_nova() -> None:
    compat.check_seams(driver.LibvirtDriver, resource_tracker.ResourceTracker,
                       libvirt_host.Host, neutron.API)


class LibvirtDriver(driver.LibvirtDriver):

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        conf.validate(CONF)
        check_nova()
        super().__init__(*args, **kwargs)

    @functools.cached_property
    def guard(self) -> guard_api.Guard:
        # Made late: only libvirt knows the node's name.
        manager = self.virtapi._compute
        return guard_api.Guard(
            self, manager.reportclient, manager.host,
            self._host.get_hostname())

    @functools.cached_property
    def _guest_pci(self) -> guest_pci.GuestPci:
        return guest_pci.GuestPci(self, self.guard)

    @functools.cached_property
    def _guest_mdevs(self) -> guest_mdevs.GuestMdevs:
        return guest_mdevs.GuestMdevs(self, self.guard)

    @property
    def _enforcing(self) -> bool:
        return bool(CONF.pci_guard.mode == 'enforce')

    def hypervisor(self) -> hypervisor.Hypervisor:
        """Proxied as nova proxies libvirt, to keep off the eventlet hub."""
        proxied: hypervisor.Hypervisor = self._host._wrap_libvirt_proxy(
            hypervisor.Hypervisor(self._host.get_connection()))
        return proxied

    # Start-up

    def init_host(self, host: str) -> None:
        # The manager makes its tracker after its driver, and first uses it
        # after this call. Nothing else holds a reference.
        manager = getattr(self.virtapi, '_compute', None)
        if manager is None or not hasattr(manager, 'rt'):
            raise compat.UnsupportedNova(['virtapi._compute.rt is missing'])
        manager.rt = tracker.GuardedResourceTracker(
            manager.rt.host, self, reportclient=manager.rt.reportclient)
        super().init_host(host)
        LOG.info('nova-pci-guard %s is on, in %s mode.',
                 nova_pci_guard.__version__, CONF.pci_guard.mode)

    def _start_inactive_mediated_devices(self) -> None:
        if self._enforcing:
            self._guest_mdevs.recover(start_idle=True)
        else:
            super()._start_inactive_mediated_devices()

    def _recreate_assigned_mediated_devices(self) -> None:
        if self._enforcing:
            self._guest_mdevs.recover(start_idle=False)
        else:
            super()._recreate_assigned_mediated_devices()

    # Operations that define or start a domain

    def _leasing(self, instance: Any) -> ContextManager[None]:
        if not self._enforcing:
            return contextlib.nullcontext()
        return self.guard.mdevs.operation(instance)

    def spawn(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            with self._leasing(instance):
                return super().spawn(context, instance, *args, **kwargs)
        except exception.ComputeResourcesUnavailable as exc:
            if self._enforcing and instance.task_state == 'rebuild_spawning':
                # Nova would take this for a refused claim, and leave the
                # server ACTIVE with its domain gone.
                raise exception.InternalError(exc.format_message()) from exc
            raise

    def finish_migration(
        self, context: Any, migration: Any, instance: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:
        with self._leasing(instance):
            return super().finish_migration(
                context, migration, instance, *args, **kwargs)

    def finish_revert_migration(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._leasing(instance):
            return super().finish_revert_migration(
                context, instance, *args, **kwargs)

    def _hard_reboot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._leasing(instance):
            return super()._hard_reboot(context, instance, *args, **kwargs)

    def rescue(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._leasing(instance):
            self._guest_mdevs.revive(instance)
            return super().rescue(context, instance, *args, **kwargs)

    def unrescue(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._leasing(instance):
            self._guest_mdevs.revive(instance)
            return super().unrescue(context, instance, *args, **kwargs)

    def suspend(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._guest_pci.own_rows(context, instance, detaching=True):
            return super().suspend(context, instance, *args, **kwargs)

    def resume(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        own_rows = self._guest_pci.own_rows(context, instance)
        with self._leasing(instance), own_rows:
            self._guest_mdevs.revive(instance)
            return super().resume(context, instance, *args, **kwargs)

    def _resume_guest_after_snapshot(
        self, context: Any, live_snapshot: bool, state: int, instance: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:
        with self._guest_pci.own_rows(context, instance):
            return super()._resume_guest_after_snapshot(
                context, live_snapshot, state, instance, *args, **kwargs)

    def check_source_migrate_data_at_dest(
        self, ctxt: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._leasing(instance):
            result = super().check_source_migrate_data_at_dest(
                ctxt, instance, *args, **kwargs)
            if self._enforcing:
                self.guard.mdevs.record_incoming(instance.uuid)
            return result

    def detach_interface(self, context: Any, instance: Any, vif: Any) -> Any:
        try:
            return super().detach_interface(context, instance, vif)
        except Exception:
            # Nova edits the definition before it asks the guest to let go.
            with excutils.save_and_reraise_exception():
                self._guest_pci.keep_defined(
                    instance, [vif], 'its detach failed')

    def _attach_direct_passthrough_ports(
        self, context: Any, instance: Any, guest: Any, network_info: Any = None
    ) -> None:
        super()._attach_direct_passthrough_ports(
            context, instance, guest, network_info)
        self._guest_pci.keep_defined(
            instance, network_info or instance.get_network_info(),
            'nova gave it back to the running guest alone')

    def _get_guest_xml(
        self, context: Any, instance: Any, network_info: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:
        """Every path that writes a new domain comes through here."""
        self._guest_pci.check_ports(context, instance, network_info)
        if self.guard.mdevs.lease:
            kwargs['mdevs'] = self._guest_mdevs.to_define(
                instance, kwargs.get('mdevs') or [], kwargs.get('accel_info'))
        with self._guest_pci.own_rows(context, instance):
            return super()._get_guest_xml(
                context, instance, network_info, *args, **kwargs)

    # mdevs

    def _allocate_mdevs(self, allocations: Any) -> Any:
        keeper = self.guard.mdevs
        if not (keeper.lease and self._vgpu_allocations(allocations)):
            return super()._allocate_mdevs(allocations)
        chosen = self._guest_mdevs.allocate(allocations)
        if chosen is None:
            with keeper.lock:
                chosen = super()._allocate_mdevs(allocations)
                keeper.add_to_lease(chosen or ())
        keeper.lease.settled = True
        return chosen

    def _get_existing_mdevs_not_assigned(
        self, parent: str, *args: Any, **kwargs: Any
    ) -> Any:
        found = super()._get_existing_mdevs_not_assigned(
            parent, *args, **kwargs)
        if not self._enforcing:
            return found
        # Nova chooses only where we could not, and takes a failed read for
        # "unused". So what the last good scan saw in use stays in use.
        host = self.guard.scanner.last
        return set(found).difference(
            self.guard.mdevs.leased(), host.holders, host.incoming)

    def _create_new_mediated_device(
        self, parent: str | None, uuid: str | None = None
    ) -> Any:
        if self._enforcing and parent:
            uuid = uuid or uuidutils.generate_uuid()
            self.guard.mdevs.record(uuid, parent)
        return super()._create_new_mediated_device(parent, uuid=uuid)

    def _get_mdev_capabilities_for_dev(
        self, devname: str, types: Any = None
    ) -> Any:
        if self._enforcing and not compat.is_usable_parent(self, devname):
            return {'dev_id': devname, 'vendor_id': None, 'types': {}}
        return super()._get_mdev_capabilities_for_dev(devname, types)

    def _get_gpu_inventories(self) -> Any:
        inventories = super()._get_gpu_inventories()
        with self.guard.errors.contained('correct the vGPU inventory'):
            counted = {name: inv['total'] for name, inv in inventories.items()}
            corrected = self.guard.vgpu_inventories(counted)
            for parent, (total, reserved) in corrected.items():
                if (counted.get(parent) == 0 and reserved == total
                        and compat.has_max_instances(self, parent)):
                    # The operator asked nova to drop the providers beyond it.
                    continue
                inventories[parent] = {
                    'min_unit': 1, 'step_size': 1, 'allocation_ratio': 1.0,
                    **inventories.get(parent, {}),
                    'total': total, 'max_unit': total, 'reserved': reserved}
        return inventories
