"""Give a guest exactly the mdevs that its allocation names."""

from __future__ import annotations

import contextlib
from typing import Any
from typing import Iterator
from typing import Sequence

from nova import exception
from oslo_log import log as logging

from nova_pci_guard.compute import books
from nova_pci_guard.compute import guard as guard_api
from nova_pci_guard.compute import mdevs as mdevs_api
from nova_pci_guard.core import findings

LOG = logging.getLogger(__name__)

# With either ignored, a guest restarts on the mdevs that it had.
_KEEP_CURRENT = {findings.Code.MDEV_MISSING, findings.Code.MDEV_WRONG_PARENT}


def _refusal(reason: object) -> Any:
    """On this exception nova tries a build on another host."""
    return exception.ComputeResourcesUnavailable(reason=str(reason))


class GuestMdevs:

    def __init__(self, driver: Any, guard: guard_api.Guard) -> None:
        self._driver = driver
        self._guard = guard
        self._mdevs = guard.mdevs

    def allocate(self, allocations: Any) -> list[str] | None:
        """Mdevs for a new domain; None leaves the choice to nova."""
        wanted = None
        with self._guard.errors.contained("read a server's allocation"):
            wanted = self._mdevs.wanted(allocations)
        try:
            return None if wanted is None else self._provide(wanted)
        except mdevs_api.NoRoom as exc:
            raise _refusal(exc) from exc

    def _provide(
        self, wanted: dict[str, int], current: Sequence[str] = ()
    ) -> list[str] | None:
        shortage = None
        with self._guard.errors.contained('choose mdevs'):
            try:
                return self._mdevs.provide(wanted, current)
            except mdevs_api.NoRoom as exc:
                shortage = exc
        if shortage:
            raise shortage
        return None

    def to_define(
        self, instance: Any, current: Sequence[str], accel_info: Any
    ) -> list[str]:
        """Correct the list that nova copied from the server's old domain."""
        lease = self._mdevs.lease
        asked = self._mdevs.count_for(instance)
        if not (lease and (asked or current)):
            return list(current)
        cyborgs = {arq.get('attach_handle_uuid') for arq in accel_info or ()}
        ours = [uuid for uuid in current if uuid not in cyborgs]
        if not lease.settled:
            ours = self._settle(instance.uuid, ours, asked)
        if len(ours) < asked:
            raise _refusal(
                f'the flavor asks for {asked} vGPU(s), and the allocation in '
                f'placement gives {len(ours)} on this host. Migrate the '
                f'server, or see nova-manage placement heal_allocations')
        return ours + [uuid for uuid in current if uuid in cyborgs]

    def _settle(
        self, server: str, current: list[str], asked: int
    ) -> list[str]:
        wanted = None
        with self._guard.errors.contained("read a server's allocation"):
            wanted = self._mdevs.wanted_by(server)
        if wanted is None or sum(wanted.values()) < asked:
            return current
        if self._guard.policy.ignore & _KEEP_CURRENT and len(current) >= asked:
            return current
        try:
            chosen = self._provide(wanted, current)
        except mdevs_api.NoRoom as exc:
            active = [uuid for uuid in current if self._is_active(uuid)]
            if len(active) < sum(wanted.values()):
                raise _refusal(exc) from exc
            # Stock nova would start it, and the audit moves its allocation.
            LOG.warning('%s keeps its mdevs, since %s.', server, exc)
            return active
        if chosen is None:
            return current
        return chosen + [uuid for uuid in current
                         if uuid not in chosen and self._is_foreign(uuid)]

    def _is_active(self, uuid: str) -> bool:
        mdev = self._guard.scanner.last.mdevs.get(uuid)
        return bool(mdev and mdev.active)

    def _is_foreign(self, uuid: str) -> bool:
        """On a parent that nova does not offer, it is not ours to drop."""
        mdev = self._guard.scanner.last.mdevs.get(uuid)
        return bool(mdev and not books.offer(self._driver, mdev.parent))

    def revive(self, instance: Any) -> None:
        """Before a start from stored XML, in which the UUIDs are fixed."""
        lease = self._mdevs.lease
        if not (lease and lease.mdevs):
            return
        lease.settled = True
        with self._guard.errors.contained("bring back a server's mdevs"):
            if self._guard.policy.acts_on(findings.Code.MDEV_MISSING):
                self._mdevs.revive_all(instance.uuid, lease.mdevs)

    def recover(self, start_idle: bool) -> None:
        """At start-up, in place of nova's recovery, which one bad mdev stops.

        Guests' mdevs come first, so that idle ones cannot take their room.
        What fails here is tried again at each audit.
        """
        host = self._guard.scanner.everything()
        if self._guard.policy.acts_on(findings.Code.MDEV_MISSING):
            for domain in host.domains.values():
                if not all(map(self._is_active, domain.mdevs)):
                    with _survived(f'the mdevs of domain {domain.name}'):
                        self._mdevs.revive_all(domain.uuid, domain.mdevs)
        if start_idle:
            for mdev in self._guard.scanner.for_mdev_choice().mdevs.values():
                if not mdev.active:
                    with _survived(f'mdev {mdev.uuid} on {mdev.parent}'):
                        self._mdevs.revive(mdev.uuid, mdev.parent)


@contextlib.contextmanager
def _survived(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as exc:
        LOG.warning('Could not bring back %s: %s',
                    findings.printable(what), exc)
