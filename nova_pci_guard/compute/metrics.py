"""The guard's figures, as a textfile for the Prometheus node exporter.

No label names a device, a domain or a reason: the set of series is fixed, and
holds nothing that someone else chose.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING
from typing import Iterator
from typing import Mapping

import nova.conf
from oslo_log import log as logging
import prometheus_client
from prometheus_client import core as prometheus

import nova_pci_guard
from nova_pci_guard.core import findings

if TYPE_CHECKING:
    from nova_pci_guard.compute import guard as guard_api

LOG = logging.getLogger(__name__)
CONF = nova.conf.CONF
PREFIX = 'nova_pci_guard_'


class Textfile:

    def __init__(self, guard: guard_api.Guard) -> None:
        self._guard = guard
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        self._failing = False

    def write(self) -> None:
        path = CONF.pci_guard.metrics_file
        if not path:
            return
        try:
            prometheus_client.write_to_textfile(path, self._registry)
        except OSError as exc:
            # Not one of the guard's own errors: those mark the host degraded,
            # and monitoring must not steer the scheduler.
            if not self._failing:
                LOG.warning('Cannot write [pci_guard] metrics_file %s: %s',
                            path, exc.strerror)
            self._failing = True
        else:
            self._failing = False

    def collect(self) -> Iterator[prometheus.Metric]:
        guard = self._guard
        yield prometheus.InfoMetricFamily(
            PREFIX.rstrip('_'), "The guard's release and mode.",
            {'version': nova_pci_guard.__version__,
             'mode': CONF.pci_guard.mode})
        yield _findings(collections.Counter(f.code for f in guard.findings))
        yield _by_code('repairs', 'Repairs made.', guard.repairs.made)
        yield _by_code(
            'repair_failures', 'Repairs that failed.', guard.repairs.failed)
        yield prometheus.CounterMetricFamily(
            f'{PREFIX}errors', "The guard's own errors.", guard.errors.total)
        for name, text, value in (
            ('withheld_devices', "PCI devices kept out of nova's pools.",
             len(guard.withheld)),
            ('degraded', '1 while the guard cannot see everything.',
             guard.degraded),
            ('last_good_scan_timestamp_seconds',
             'When an audit last read every source; 0 if none has.',
             guard.last_good_audit),
            ('scan_duration_seconds', 'How long the last audit took.',
             guard.audit_seconds),
        ):
            yield prometheus.GaugeMetricFamily(PREFIX + name, text, value)


# Each code has a series from the start, or increase() would miss its first.

def _findings(counts: Mapping[findings.Code, int]) -> prometheus.Metric:
    family = prometheus.GaugeMetricFamily(
        f'{PREFIX}findings', 'Open findings.', labels=['code', 'severity'])
    for code, kind in findings.KINDS.items():
        family.add_metric([code.value, 'fault' if kind.is_fault else 'notice'],
                          counts.get(code, 0))
    return family


def _by_code(
    name: str, text: str, counts: Mapping[findings.Code, int]
) -> prometheus.Metric:
    family = prometheus.CounterMetricFamily(
        PREFIX + name, text, labels=['code'])
    for code in findings.Code:
        family.add_metric([code.value], counts.get(code, 0))
    return family
