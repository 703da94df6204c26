"""The resource tracker's seams. The guard's work happens under its lock."""

from __future__ import annotations

import functools
from typing import Any
from typing import Callable
from typing import Mapping

from nova import utils
from nova.compute import resource_tracker
from oslo_log import log as logging
from oslo_utils import excutils

from nova_pci_guard.compute import aborts
from nova_pci_guard.compute import guard as guard_module
from nova_pci_guard.core import flavor
from nova_pci_guard.core import report

LOG = logging.getLogger(__name__)

# Fair, as nova takes it: without that, the same name is another lock. A fair
# lock is re-entrant, so fencing and nova's own claim are one atomic step.
_locked: Callable[[Callable[..., Any]], Callable[..., Any]] = (
    utils.synchronized(resource_tracker.COMPUTE_RESOURCE_SEMAPHORE, fair=True))


def _asks_for_pci(instance: Any) -> bool:
    return bool(instance.pci_requests and instance.pci_requests.requests)


class GuardedResourceTracker(resource_tracker.ResourceTracker):

    @property
    def _guard(self) -> guard_module.Guard:
        guard: guard_module.Guard = self.driver.guard
        return guard

    @_locked
    def instance_claim(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        claim = functools.partial(
            super().instance_claim, context, instance, *args, **kwargs)
        if not (self.pci_tracker and _asks_for_pci(instance)):
            return claim()
        self._fence(context)
        return self._undoable(context, instance, claim)

    @_locked
    def _move_claim(
        self, context: Any, instance: Any, new_flavor: Any, nodename: str,
        migration: Any, allocations: Mapping[str, Any] | None,
        *args: Any, **kwargs: Any,
    ) -> Any:
        claim = functools.partial(
            super()._move_claim, context, instance, new_flavor, nodename,
            migration, allocations, *args, **kwargs)
        if not (self.pci_tracker and (
                _asks_for_pci(instance)
                or flavor.PCI_ALIAS in new_flavor.extra_specs)):
            return claim()
        self._fence(context)
        with self._guard.only_allocated(self.pci_tracker, allocations or {}):
            return self._undoable(context, instance, claim)

    @_locked
    def claim_pci_devices(
        self, context: Any, pci_requests: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Port attach and live migration."""
        if self.pci_tracker and pci_requests.requests:
            self._guard.note_port_claims(pci_requests)
            self._fence(context)
        return super().claim_pci_devices(
            context, pci_requests, *args, **kwargs)

    def _fence(self, context: Any) -> None:
        # A refused claim saves nothing, so the scheduler must hear of it now.
        if self._guard.fence_for_claim(self.pci_tracker):
            self._publish(context)

    def _publish(self, context: Any) -> None:
        with self._guard.errors.contained('publish the pools'):
            for compute_node in self.compute_nodes.values():
                self._update(context.elevated(), compute_node)

    def _undoable(
        self, context: Any, instance: Any, make_claim: Callable[[], Any]
    ) -> Any:
        before = None
        with self._guard.errors.contained('copy the PCI state'):
            if self._guard.policy.enforce:
                before = aborts.BeforeClaim(self.pci_tracker, instance)
        if before is None:
            return make_claim()
        try:
            claim = make_claim()
        except Exception:
            with excutils.save_and_reraise_exception():
                before.claim_made()
                self._undo(context, before)
        before.claim_made()
        claim.abort = functools.partial(
            self._abort, context, claim.abort, before)
        return claim

    @_locked
    def _abort(
        self, context: Any, abort: Callable[[], None],
        before: aborts.BeforeClaim,
    ) -> None:
        try:
            abort()
        finally:
            self._undo(context, before)

    def _undo(self, context: Any, before: aborts.BeforeClaim) -> None:
        with self._guard.errors.contained('undo a claim'):
            if before.restore():
                self._publish(context)

    def delete_allocation_for_evacuated_instance(
        self, context: Any, instance: Any, node: str, *args: Any, **kwargs: Any
    ) -> None:
        # Nova also calls this when a plain rebuild fails, and so deletes the
        # allocation of a server that stays where it is.
        if (instance.host, instance.node) == (self.host, node) and (
                self._guard.policy.enforce
                and (_asks_for_pci(instance)
                     or self._guard.mdevs.count_for(instance))):
            LOG.info('Kept the allocation of %s: its rebuild failed, but it '
                     'still has its devices here.', instance.uuid)
            return
        super().delete_allocation_for_evacuated_instance(
            context, instance, node, *args, **kwargs)

    def update_available_resource(
        self, context: Any, *args: Any, **kwargs: Any
    ) -> None:
        try:
            super().update_available_resource(context, *args, **kwargs)
        except Exception:
            # Nova gives up before its update if libvirt fails it. The
            # scheduler should still hear what the guard makes of that.
            with excutils.save_and_reraise_exception():
                self._report_trouble(context)

    @_locked
    def _report_trouble(self, context: Any) -> None:
        if self._guard.host_is_unreadable():
            self._publish(context)

    @_locked
    def _update_available_resource(self, *args: Any, **kwargs: Any) -> None:
        # The audit itself runs in _update: after nova has cleaned its usage,
        # and before anything is published.
        self._guard.request_audit()
        super()._update_available_resource(*args, **kwargs)

    def _update(
        self, context: Any, compute_node: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self.pci_tracker:
            self._guard.before_update(context, self.pci_tracker)
            with self._guard.errors.contained('publish the report'):
                compute_node.stats = {
                    **compute_node.stats,
                    report.KEY: self._guard.report().encode()}
                # Older releases save the node without refreshing this.
                compute_node.pci_device_pools = (
                    self.pci_tracker.stats.to_device_pools_obj())
        super()._update(context, compute_node, *args, **kwargs)
