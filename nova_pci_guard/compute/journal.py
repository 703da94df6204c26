"""Log each finding once, when it appears, and each hold when it ends."""

from __future__ import annotations

from typing import Iterable

from oslo_log import log as logging

from nova_pci_guard.core import findings
from nova_pci_guard.core import model

LOG = logging.getLogger(__name__)


class Journal:

    def __init__(self) -> None:
        self._open: dict[object, findings.Finding] = {}

    def record(
        self, found: Iterable[findings.Finding], policy: model.Policy
    ) -> None:
        current: dict[object, findings.Finding] = {f.key: f for f in found}
        for key, finding in current.items():
            if key not in self._open:
                _log_new(finding, policy)
        still_withheld = {f.device for f in current.values() if f.withhold}
        for finding in self._open.values():
            if (finding.withhold and policy.acts_on(finding.code)
                    and finding.device not in still_withheld):
                LOG.info('No longer withholding %s', finding)
        self._open = current


def _log_new(finding: findings.Finding, policy: model.Policy) -> None:
    log = LOG.warning if finding.kind.is_fault else LOG.info
    if not policy.acts_on(finding.code):
        log('Not acting on %s', finding)
    elif finding.withhold:
        log('Withholding %s', finding)
    elif finding.repairable or not finding.kind.is_fault:
        log('Found %s. The guard %s.', finding, finding.kind.action)
    else:
        log('Found %s. Remedy: %s', finding,
            findings.printable(finding.remedy))
