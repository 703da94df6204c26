"""Choose, lease, create and remove mediated devices.

Nova counts an mdev as taken only while a domain names it. That leaves out the
time from choosing to defining, and every restart, which undefines the domain
first. A lease covers a whole driver operation.

Locks are taken in this order: nova's tracker, ours, nova's vGPU lock.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import errno
import os
import threading
import time
from typing import Any
from typing import Callable
from typing import Collection
from typing import Iterable
from typing import Iterator
from typing import Mapping

import nova.conf
from oslo_log import log as logging
from oslo_utils import uuidutils

from nova_pci_guard import compat
from nova_pci_guard.compute import books
from nova_pci_guard.compute import errors as errors_api
from nova_pci_guard.compute import placement as placement_api
from nova_pci_guard.core import address
from nova_pci_guard.core import flavor
from nova_pci_guard.core import model
from nova_pci_guard.core import vgpus
from nova_pci_guard.host import scanner as scanner_api
from nova_pci_guard.host import state

LOG = logging.getLogger(__name__)
CONF = nova.conf.CONF


class NoRoom(Exception):
    pass


@dataclasses.dataclass(eq=False)
class Lease:
    server: str
    mdevs: set[str] = dataclasses.field(default_factory=set)
    # The operation has its mdevs, so they must not be chosen again.
    settled: bool = False


class MdevKeeper:

    def __init__(
        self, driver: Any, scanner: scanner_api.Scanner,
        placement: placement_api.Placement, state_file: state.StateFile,
        errors: errors_api.Errors, on_shortage: Callable[[], None],
    ) -> None:
        self.lock = threading.RLock()
        self._driver = driver
        self._scanner = scanner
        self._placement = placement
        self._state_file = state_file
        self._errors = errors
        self._on_shortage = on_shortage
        self._leases: list[Lease] = []
        self._operation = threading.local()
        self._idle_since: dict[str, float] = {}
        self._found_busy: set[str] = set()
        # Handed out since the domains were last read in full.
        self._given: set[str] = set()

    @property
    def resource_classes(self) -> set[str]:
        if not self._driver.supported_vgpu_types:
            return set()
        return set(self._driver._get_supported_mdev_resource_classes())

    def count_for(self, instance: Any) -> int:
        """How many mdevs the server's flavor asks this host for."""
        classes = self.resource_classes
        if not classes:
            return 0
        asked = flavor.resources(instance.flavor.extra_specs)
        return sum(asked.get(name, 0) for name in classes)

    # Leases

    @property
    def lease(self) -> Lease | None:
        """That of the operation which this thread is running."""
        return getattr(self._operation, 'lease', None)

    def leased(self, besides: Lease | None = None) -> set[str]:
        with self.lock:
            return {uuid for lease in self._leases if lease is not besides
                    for uuid in lease.mdevs}

    @contextlib.contextmanager
    def operation(self, instance: Any) -> Iterator[None]:
        """Lease what the server's domain has, and all that it is given."""
        if self.lease or not self.resource_classes:
            yield
            return
        lease = self._operation.lease = Lease(instance.uuid)
        with self._errors.contained('lease mdevs'):
            if self.count_for(instance):
                with self.lock:
                    self.add_to_lease(
                        d for d in self._scanner.devices_of(instance.uuid)
                        if not address.is_pci(d))
        try:
            yield
        except Exception as exc:
            # The only sign of a holder whose process we may not see.
            if os.strerror(errno.EBUSY) in str(exc):
                self._found_busy |= lease.mdevs
            raise
        else:
            self._found_busy -= lease.mdevs
        finally:
            self._operation.lease = None
            if lease.mdevs:
                with self.lock:
                    self._leases.remove(lease)

    def add_to_lease(self, uuids: Iterable[str]) -> None:
        lease = self.lease
        with self.lock:
            for uuid in uuids:
                self._idle_since.pop(uuid, None)
                if lease:
                    if not lease.mdevs:
                        self._leases.append(lease)
                    lease.mdevs.add(uuid)

    # Choosing

    def wanted(
        self, allocations: Mapping[str, Any] | None
    ) -> dict[str, int] | None:
        """Parent -> count, or None where the allocation does not say."""
        return placement_api.vgpus_by_parent(
            allocations or {}, self._placement.tree(), self.resource_classes)

    def wanted_by(self, server: str) -> dict[str, int] | None:
        return self.wanted(self._placement.allocations(server))

    def provide(
        self, wanted: Mapping[str, int], current: Collection[str] = ()
    ) -> list[str] | None:
        """Active mdevs, exactly as wanted; None if they cannot be listed.

        :param current: the server's own, which it keeps where they fit.
        :raises NoRoom: with the parent and the cause.
        """
        with self.lock:
            host = self._scanner.for_mdev_choice()
            if 'libvirt mdevs' in host.errors:
                return None
            if 'libvirt domains' not in host.errors:
                self._given.clear()
            chosen: list[str] = []
            for parent, count in sorted(wanted.items()):
                chosen += self._provide_on(host, parent, count, [
                    uuid for uuid in current if uuid not in chosen])
            return chosen

    def _provide_on(
        self, host: model.Host, parent: str, count: int, current: list[str]
    ) -> list[str]:
        offer = books.offer(self._driver, parent)
        options = vgpus.candidates(
            host, parent, offer.type if offer else '',
            self.lease.server if self.lease else '', current,
            self.leased(besides=self.lease))
        options += [uuidutils.generate_uuid() for _ in range(count)]
        if 'libvirt domains' in host.errors:
            # One that looks idle may not be. A new one is nobody else's.
            options = sorted(
                (u for u in options if u in current or u not in self._given),
                key=lambda u: u in host.mdevs and u not in current)
        options.sort(key=self._found_busy.__contains__)
        chosen, cause = [], ''
        for uuid in options:
            try:
                self.revive(uuid, parent)
            except Exception as exc:
                # One mdev that will not start must not stop the guest.
                cause = str(exc)
                LOG.warning('Cannot use mdev %s on %s: %s', uuid, parent, exc)
                continue
            chosen.append(uuid)
            self._given.add(uuid)
            self.add_to_lease([uuid])
            if uuid not in current:
                LOG.info('Gave mdev %s on %s to %s: %s.', uuid, parent,
                         self.lease.server if self.lease else 'a server',
                         'it was idle' if uuid in host.mdevs else 'it is new')
            if len(chosen) == count:
                return chosen
        self._on_shortage()
        raise NoRoom(f'no vGPU can be had on {parent}: {cause}')

    def revive(self, uuid: str, parent: str) -> None:
        """Make the mdev active: start its definition, or create it."""
        mdev = self._scanner.last.mdevs.get(uuid)
        if mdev and not mdev.active:
            self._driver.hypervisor().start_mdev(mdev.name)
        elif not (mdev or self._driver._create_new_mediated_device(
                parent, uuid=uuid)):
            raise NoRoom(f'{parent} is full, or not ready')

    def revive_all(self, server: str, named: Collection[str]) -> None:
        """Bring back a stopped domain's own mdevs, and give it no others."""
        with self.lock:
            host = self._scanner.for_mdev_choice()
            if 'libvirt mdevs' in host.errors or all(
                    uuid in host.mdevs and host.mdevs[uuid].active
                    for uuid in named):
                return
            unbacked = collections.Counter(self.wanted_by(server))
            unbacked -= collections.Counter(
                host.mdevs[uuid].parent for uuid in named
                if uuid in host.mdevs and host.mdevs[uuid].active)
            for uuid, parent in vgpus.homes_for_absent(
                    host, named, list(unbacked.elements())):
                self.revive(uuid, parent)
                LOG.info('Brought back mdev %s on %s, held by %s: the guest '
                         'is about to start.', uuid, parent, server)

    # Ownership and removal

    def record(self, uuid: str, parent: str) -> None:
        """Call before creating. Unrecorded, the mdev is merely kept."""
        try:
            with self._state_file.edit() as stored:
                stored.owned[uuid] = parent
        except state.StateError as exc:
            LOG.warning('mdev %s will never be cleaned up: %s', uuid, exc)

    def record_incoming(self, server: str) -> None:
        """Nova forgets a live migration's mdevs if it is restarted."""
        with self._errors.contained('record incoming mdevs'):
            claimed = compat.mdevs_claimed_for(self._driver, server)
            if claimed:
                with self._state_file.edit() as stored:
                    stored.incoming.update(dict.fromkeys(claimed, server))

    def idle_long_enough(self, idle: Collection[str]) -> set[str]:
        now = time.monotonic()
        with self.lock:
            self._idle_since = {
                uuid: self._idle_since.get(uuid, now) for uuid in idle}
            return {uuid for uuid, since in self._idle_since.items()
                    if now - since >= CONF.pci_guard.mdev_idle_seconds}

    def remove(self, mdev: model.Mdev) -> None:
        """The record outlives the mdev, so a half-done removal is resumed."""
        self._driver.hypervisor().remove_mdev(mdev.name, mdev.active)

    def forget_vanished(self) -> None:
        """Drop the records of mdevs that are gone and that nothing names."""
        def vanished(host: model.Host) -> list[str]:
            leased = self.leased()
            return [uuid for uuid, parent in host.owned.items()
                    if uuid not in host.mdevs and parent in host.parents
                    and vgpus.is_idle(host, uuid, leased) and not host.errors]

        if vanished(self._scanner.last):
            # That scan may have fallen between a record and its mdev.
            with self.lock:
                gone = vanished(self._scanner.for_mdev_choice())
                with self._state_file.edit() as stored:
                    for uuid in gone:
                        stored.owned.pop(uuid, None)

    def release_incoming(self, host: model.Host, known: model.Books) -> bool:
        """Let go of what live migrations that are over had claimed."""
        over = {uuid: server for uuid, server in host.incoming.items()
                if server not in known.servers
                or not known.servers[server].busy}
        if not over or host.errors or known.errors:
            return False
        with self._state_file.edit() as stored:
            for uuid, server in over.items():
                stored.incoming.pop(uuid, None)
                compat.forget_claimed_mdevs(self._driver, server)
        return True
