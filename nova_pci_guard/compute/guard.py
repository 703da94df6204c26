"""The loop: observe the host, compare with nova's books, act, publish."""

from __future__ import annotations

import collections
import contextlib
import time
from typing import Any
from typing import Iterator
from typing import Mapping

import nova.conf
from oslo_utils import timeutils

import nova_pci_guard
from nova_pci_guard import conf
from nova_pci_guard.compute import books as books_api
from nova_pci_guard.compute import errors
from nova_pci_guard.compute import journal
from nova_pci_guard.compute import mdevs
from nova_pci_guard.compute import metrics
from nova_pci_guard.compute import placement as placement_api
from nova_pci_guard.compute import pools
from nova_pci_guard.compute import repairs
from nova_pci_guard.core import audit
from nova_pci_guard.core import capacity
from nova_pci_guard.core import findings
from nova_pci_guard.core import holds
from nova_pci_guard.core import model
from nova_pci_guard.core import report
from nova_pci_guard.host import scanner as scanner_api
from nova_pci_guard.host import state

CONF = nova.conf.CONF


class Guard:
    """One compute node's guard. The tracker calls it under nova's lock."""

    def __init__(self, driver: Any, client: Any, host: str, node: str) -> None:
        state_file = state.StateFile(CONF.state_path, node)
        placement = placement_api.Placement(client, node)
        self.host, self.node = host, node
        self.errors = errors.Errors()
        self.scanner = scanner_api.Scanner(driver.hypervisor, state_file)
        self.mdevs = mdevs.MdevKeeper(
            driver, self.scanner, placement, state_file, self.errors,
            self.request_refresh)
        self.repairs = repairs.Repairs(
            driver, self.scanner, placement, self.mdevs)
        self._reader = books_api.BooksReader(driver, placement, host, node)
        self._fence = pools.Fence()
        self._textfile = metrics.Textfile(self)
        self._hold_journal, self._journal = (
            journal.Journal(), journal.Journal())

        self._audit_due = self._refresh_due = False
        self._holds: list[findings.Finding] = []
        self._disagreements: list[findings.Finding] = []
        self._books = model.Books()
        # The last host and books that were read together, placement included.
        self._vgpu_view: tuple[model.Host, model.Books] | None = None
        self._free_at_scan: set[str] = set()
        self._errors_before_audit = 0
        self.audited_at = self.last_good_audit = 0
        self.audit_seconds = 0.0

    @property
    def policy(self) -> model.Policy:
        return conf.policy(CONF)

    @property
    def findings(self) -> list[findings.Finding]:
        return [*self._holds, *self._disagreements,
                *audit.unreadable(self.scanner.last, self._books)]

    @property
    def withheld(self) -> set[str]:
        policy = self.policy
        return {f.device for f in self._holds if policy.acts_on(f.code)}

    def request_audit(self) -> None:
        self._audit_due = True

    def request_refresh(self) -> None:
        """Have the next update look at the host again, without repairs."""
        self._refresh_due = True

    def host_is_unreadable(self) -> bool:
        return bool(self.scanner.everything().errors)

    def note_port_claims(self, pci_requests: Any) -> None:
        with self.errors.contained('note a port claim'):
            self._reader.port_claims.update(
                (pci_requests.instance_uuid, request.requester_id)
                for request in pci_requests.requests
                if 'requester_id' in request)

    def fence_for_claim(self, pci_tracker: Any) -> bool:
        """Look at the host now, and say whether the pools changed."""
        with self.errors.contained('check the host before a claim'):
            return self._refence(pci_tracker, rescan=True)
        return False

    @contextlib.contextmanager
    def only_allocated(
        self, pci_tracker: Any, allocations: Mapping[str, Any]
    ) -> Iterator[None]:
        with self.errors.contained('narrow the pools to an allocation'):
            if self.policy.enforce:
                self._fence.apply(pci_tracker, self.withheld.union(
                    pools.beyond_allocation(pci_tracker.stats, allocations)))
        try:
            yield
        finally:
            with self.errors.contained('widen the pools again'):
                self._fence.apply(pci_tracker, self.withheld)

    def before_update(self, context: Any, pci_tracker: Any) -> None:
        audit_due, self._audit_due = self._audit_due, False
        refresh_due, self._refresh_due = self._refresh_due, False
        with self.errors.contained('audit the host'):
            if audit_due:
                self._audit(context.elevated(), pci_tracker)
            elif refresh_due:
                self._observe(context.elevated(), pci_tracker)
        with self.errors.contained('withhold devices'):
            self._refence(pci_tracker)
            self._journal.record(
                [f for f in self.findings if not f.withhold], self.policy)
        with self.errors.contained('write the metrics'):
            self._textfile.write()

    def _refence(self, pci_tracker: Any, rescan: bool = False) -> bool:
        rows = books_api.rows(pci_tracker.pci_devs)
        free = {row.address for row in rows.values() if row.available}
        # The last scan still shows the guest whose device was just freed.
        if rescan or not free <= self._free_at_scan:
            self.scanner.for_pci_claim()
        self._free_at_scan = free
        self._holds = holds.find(self.scanner.last, rows, self.policy)
        self._hold_journal.record(self._holds, self.policy)
        return self._fence.apply(pci_tracker, self.withheld)

    def _observe(self, context: Any, pci_tracker: Any) -> model.Host:
        host = self.scanner.everything()
        self._books = books = self._reader.read(
            context, host, pci_tracker.pci_devs, pci_tracker.dev_filter)
        self._free_at_scan = {
            row.address for row in books.rows.values() if row.available}
        if not books.errors.keys() & {'nova', 'placement'}:
            self._vgpu_view = host, books
        self._disagreements = audit.disagreements(
            host, books, self.policy, self.mdevs.leased())
        return host

    def _audit(self, context: Any, pci_tracker: Any) -> None:
        started = time.monotonic()
        self._errors_before_audit = self.errors.total
        self.audited_at = int(timeutils.utcnow_ts())
        host = self._observe(context, pci_tracker)
        enforce = self.policy.enforce
        if enforce and self.mdevs.release_incoming(host, self._books):
            self._observe(context, pci_tracker)
        if self.repairs.confirm(self._disagreements, self.policy):
            # Nova's device sync expects the pools as it left them.
            self._fence.apply(pci_tracker, ())
            with self.mdevs.lock:
                self._repair(context, pci_tracker)
        if enforce:
            self.mdevs.forget_vanished()
        self.audit_seconds = time.monotonic() - started
        if not self.degraded:
            self.last_good_audit = self.audited_at

    def _repair(self, context: Any, pci_tracker: Any) -> None:
        """Look again before each round, since one repair can clear the way
        for the next: a stale domain, its row, then the row's allocation."""
        self._journal.record(self._disagreements, self.policy)
        self._observe(context, pci_tracker)
        while self.repairs.apply(
                context, pci_tracker, self._books, self._disagreements):
            self._observe(context, pci_tracker)

    @property
    def degraded(self) -> bool:
        return bool(self.scanner.last.errors or self._books.errors
                    or self.errors.total > self._errors_before_audit)

    def vgpu_inventories(
        self, counted: Mapping[str, int]
    ) -> dict[str, tuple[int, int]]:
        if not (self._vgpu_view and self.policy.enforce):
            return {}
        return capacity.inventories(counted, *self._vgpu_view, self.policy)

    def report(self) -> report.Report:
        policy, withheld = self.policy, self.withheld
        return report.Report(
            guard=nova_pci_guard.__version__,
            mode=CONF.pci_guard.mode,
            at=self.audited_at,
            degraded=self.degraded,
            findings=collections.Counter(f.code.value for f in self.findings),
            vgpu_classes=sorted(self.mdevs.resource_classes),
            withheld_count=len(withheld),
            withheld=sorted(withheld),
            ceilings=(capacity.ceilings(*self._vgpu_view, policy)
                      if self._vgpu_view else {}),
        )
