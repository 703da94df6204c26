"""The scheduler filter."""

from __future__ import annotations

import collections
from typing import Any
from typing import Iterable

import nova.conf
from nova.scheduler import filters
from nova.scheduler import utils as scheduler_utils
from oslo_log import log as logging
from oslo_utils import timeutils

from nova_pci_guard import compat
from nova_pci_guard import conf
from nova_pci_guard.core import flavor
from nova_pci_guard.core import report

LOG = logging.getLogger(__name__)
CONF = nova.conf.CONF
conf.register(CONF)


class PciGuardFilter(filters.BaseHostFilter):
    """PciPassthroughFilter's whole job, plus what each compute reports.

    One object serves all requests, so it keeps nothing between them.
    """

    # A rebuild keeps the devices that the server has.
    RUN_ON_REBUILD = False

    def __init__(self) -> None:
        super().__init__()
        conf.validate(CONF)

    def host_passes(self, host_state: Any, spec_obj: Any) -> bool:
        return bool(_Screening(spec_obj).passing([host_state]))

    def filter_all(
        self, filter_obj_list: Iterable[Any], spec_obj: Any
    ) -> list[Any]:
        if scheduler_utils.request_is_rebuild(spec_obj):
            return list(filter_obj_list)
        return _Screening(spec_obj).passing(filter_obj_list)


class _Screening:
    """One request's pass over the hosts."""

    def __init__(self, spec: Any) -> None:
        self._spec = spec
        self._requests = list(
            spec.pci_requests.requests if spec.pci_requests else ())
        # Any custom class may be an mdev class; the report says which are.
        self._classes = {
            name for name in flavor.resources(spec.flavor.extra_specs)
            if name == 'VGPU' or name.startswith('CUSTOM_')}
        self._matcher = _Matcher(self._requests)
        self._has_candidates = compat.has_allocation_candidates()
        self._strict = CONF.pci_guard.reject_unreliable_reports
        self._oldest = timeutils.utcnow_ts() - CONF.pci_guard.report_max_age
        self._doubted: dict[str, list[str]] = collections.defaultdict(list)

    def passing(self, hosts: Iterable[Any]) -> list[Any]:
        if not (self._requests or self._classes):
            return list(hosts)
        passed = []
        refusals: collections.Counter[str] = collections.Counter()
        for host in hosts:
            cause = self._refusal(host)
            if cause:
                refusals[cause] += 1
            else:
                passed.append(host)
        for doubt, names in self._doubted.items():
            LOG.warning(
                'Passing %d host(s) whose device report is %s: %s%s',
                len(names), doubt, ', '.join(names[:5]),
                ', ...' if len(names) > 5 else '')
        if refusals and not passed:
            LOG.info(
                'No host has the devices for server %s: %s',
                self._spec.instance_uuid,
                '; '.join(f'{count} {cause}'
                          for cause, count in refusals.most_common()))
        return passed

    def _refusal(self, host: Any) -> str | None:
        found, doubt = self._read_report(host)
        if doubt and self._strict:
            return f'with a {doubt} report'
        if self._requests and not self._has_pci(host):
            if found and found.withheld_count:
                return 'with too few PCI devices, some being withheld'
            return 'with too few free PCI devices'
        if doubt:
            self._doubted[doubt].append(host.host)
        elif found and found.ceilings and not self._has_vgpus(host, found):
            return 'whose vGPUs are not really free'
        if found and self._has_candidates and self._classes.intersection(
                found.vgpu_classes):
            _take_turns(host)
        return None

    def _read_report(
        self, host: Any
    ) -> tuple[report.Report | None, str | None]:
        """The report, and why this request should not rely on it."""
        text = (getattr(host, 'stats', None) or {}).get(report.KEY)
        if text is None:
            return None, None
        found = doubt = None
        try:
            found = report.decode(text)
        except report.UnreadableReport as exc:
            doubt = exc.cause
        if found and found.mode != 'enforce':
            # A host that only observes must be scheduled as before.
            return None, None
        if found and found.at < self._oldest:
            doubt = 'stale'
        elif found and found.degraded:
            doubt = 'degraded'
        if doubt and not self._requests and self._classes.isdisjoint(
                found.vgpu_classes if found else ['VGPU']):
            return None, None
        return found, doubt

    def _has_pci(self, host: Any) -> bool:
        if not host.pci_stats:
            return False
        if not self._has_candidates:
            return self._matcher.fits(host.pci_stats)
        host.allocation_candidates = self._matcher.fitting(
            host.pci_stats, host.allocation_candidates)
        return bool(host.allocation_candidates)

    def _has_vgpus(self, host: Any, found: report.Report) -> bool:
        if not self._has_candidates:
            # Placement's reserved counts have to do.
            return True
        host.allocation_candidates = [
            candidate for candidate in host.allocation_candidates
            if all(sum(share['resources'].values()) <= found.ceilings[provider]
                   for provider, share in candidate['allocations'].items()
                   if provider in found.ceilings)
        ]
        return bool(host.allocation_candidates)


def _take_turns(host: Any) -> None:
    """Give each server of a multi-create the host's next candidate.

    Nova claims the first one every time, and so fails on the second server
    where a provider holds one vGPU. A host state lasts for one request.
    """
    before = getattr(host, 'pci_guard_servers', host.num_instances)
    host.pci_guard_servers = host.num_instances
    if host.num_instances > before:
        first, *rest = host.allocation_candidates
        host.allocation_candidates = [*rest, first]


class _Matcher:
    """Asks nova's matching once for each distinct shape of pools.

    Two hosts with the same pools differ only in their providers' UUIDs, which
    the matching merely compares. So a shape has positions in place of them.
    Nor can it matter how many devices a pool has beyond all that are asked.
    """

    def __init__(self, requests: list[Any]) -> None:
        self._requests = requests
        # Providers that the requests themselves name keep their identity.
        self._named = {
            uuid: uuid for request in requests for spec in request.spec or ()
            for uuid in (spec.get('rp_uuids') or '').split(',')}
        self._enough = sum(request.count for request in requests)
        self._verdicts: dict[object, dict[object, bool]] = {}

    def fits(self, stats: Any) -> bool:
        return bool(self.fitting(stats, [{'mappings': {}}]))

    def fitting(self, stats: Any, candidates: list[Any]) -> list[Any]:
        positions: dict[str, object] = dict(self._named)
        shape: list[object] = []
        for pool in stats.pools:
            pool = pool.copy()
            if pool['count'] > self._enough:
                pool['count'] = self._enough
            if 'rp_uuid' in pool:
                pool['rp_uuid'] = positions.setdefault(
                    pool['rp_uuid'], len(positions))
            shape += (len(pool), *pool, *pool.values())
        verdicts = self._verdicts.setdefault(tuple(shape), {})

        passed = []
        for candidate in candidates:
            mapping = candidate['mappings']
            key = tuple([(group, positions.get(providers[0]))
                         for group, providers in mapping.items()])
            verdict = verdicts.get(key)
            if verdict is None:
                verdict = verdicts[key] = compat.pools_support(
                    stats, self._requests, mapping)
            if verdict:
                passed.append(candidate)
        return passed
