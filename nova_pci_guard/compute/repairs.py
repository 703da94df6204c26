"""Which repairs are due: those whose finding has proved to last."""

from __future__ import annotations

import collections
from typing import Any
from typing import Sequence

import nova.conf
from oslo_log import log as logging

from nova_pci_guard.compute import mdevs as mdevs_api
from nova_pci_guard.compute import mender as mender_api
from nova_pci_guard.compute import placement as placement_api
from nova_pci_guard.core import findings
from nova_pci_guard.core import model
from nova_pci_guard.host import scanner as scanner_api

LOG = logging.getLogger(__name__)
CONF = nova.conf.CONF
Code = findings.Code

# These take nothing that a server could be using, so they need not wait.
_AT_ONCE = (Code.PCI_APPEARED, Code.MDEV_MISSING, Code.MDEV_OBSOLETE)


class Repairs:
    """A finding must stand on two audits in a row, and once more after."""

    def __init__(
        self, driver: Any, scanner: scanner_api.Scanner,
        placement: placement_api.Placement, mdevs: mdevs_api.MdevKeeper,
    ) -> None:
        self._driver = driver
        self._scanner = scanner
        self._placement = placement
        self._mdevs = mdevs
        self._seen: set[object] = set()
        self._due: set[object] = set()
        self._troubled: set[str] = set()
        self._budget = 0
        self.made: collections.Counter[Code] = collections.Counter()
        self.failed: collections.Counter[Code] = collections.Counter()

    def confirm(
        self, found: Sequence[findings.Finding], policy: model.Policy
    ) -> bool:
        """Take one periodic audit's findings; say if any repair is due."""
        ripe = self._mdevs.idle_long_enough(
            [f.device for f in found if f.code is Code.MDEV_IDLE])
        due = [
            f for f in found
            if policy.acts_on(f.code)
            and (f.key in self._seen or f.code in _AT_ONCE)
            and (f.code is not Code.MDEV_IDLE or f.device in ripe)]
        self._seen = {f.key for f in found}
        self._due = {f.key for f in due}
        # An allocation turns surplus only as its row is freed.
        self._troubled = {
            f.server for f in due if f.code is Code.PCI_SURPLUS
            and policy.acts_on(Code.ALLOCATION_SURPLUS)}
        self._budget = CONF.pci_guard.max_repairs_per_pass
        return any(f.repairable for f in due)

    def _is_due(self, finding: findings.Finding) -> bool:
        return finding.repairable and (finding.key in self._due or (
            finding.code is Code.ALLOCATION_SURPLUS
            and finding.server in self._troubled))

    def apply(
        self, context: Any, pci_tracker: Any, books: model.Books,
        found: Sequence[findings.Finding],
    ) -> bool:
        """Make the due repairs that still stand; say if any succeeded."""
        due = list(filter(self._is_due, found))
        self._due -= {f.key for f in due}
        self._troubled -= {
            f.server for f in due if f.code is Code.ALLOCATION_SURPLUS}
        mender = mender_api.Mender(
            context, pci_tracker, books, self._driver, self._scanner,
            self._placement, self._mdevs)
        budget = self._budget
        for batch in _batches(due, self._scanner.last):
            if self._budget <= 0:
                break
            try:
                mender.mend(batch)
            except Exception as exc:
                for finding in batch:
                    self.failed[finding.code] += 1
                    LOG.error('Could not repair %s. Cause: %s. Remedy: %s',
                              finding, exc, findings.printable(finding.remedy))
                continue
            self._budget -= len(batch)
            for finding in batch:
                self.made[finding.code] += 1
                LOG.info('Repaired %s. The guard %s.',
                         finding, finding.kind.action)
        return self._budget < budget


def _batches(
    due: list[findings.Finding], host: model.Host
) -> list[list[findings.Finding]]:
    """One finding each, but for those that only succeed together."""
    batches: list[tuple[set[str], list[findings.Finding]]] = []
    for finding in due:
        ties = set()
        if finding.code is Code.MDEV_WRONG_PARENT:
            ties = {finding.target, host.mdevs[finding.device].parent}
        elif finding.code is Code.PCI_APPEARED:
            ties = {finding.code.value}
        joined = [batch for batch in batches if ties & batch[0]]
        batches = [batch for batch in batches if not ties & batch[0]]
        batches.append((ties.union(*(batch[0] for batch in joined)),
                        [*(f for batch in joined for f in batch[1]), finding]))
    return [members for _, members in batches]
