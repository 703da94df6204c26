"""The filter alone, and within a whole scheduling pass."""

from __future__ import annotations

import time
from typing import Any
from unittest import mock

import nova.conf
from nova.scheduler import host_manager
from nova.scheduler.filters import pci_passthrough_filter

from benchmarks import fleet
from benchmarks import timing
from nova_pci_guard import scheduler

CONF = nova.conf.CONF
STOCK, GUARD = (pci_passthrough_filter.PciPassthroughFilter,
                scheduler.PciGuardFilter)


def _hosts(count: int, in_placement: bool, all_unlike: bool = False) -> Any:
    """This many hosts reach the filter."""
    nodes = fleet.offered(fleet.nodes(
        count * (3 if in_placement else 1), in_placement, all_unlike),
        in_placement)[:count]
    return [(fleet.host_state(n), fleet.candidates(n)) for n in nodes]


def _filter(cls: type, hosts: Any, repeat: int) -> tuple[float, Any]:
    spec, survivors = fleet.request(), []

    def prepare() -> list[Any]:
        for state, candidates in hosts:
            state.allocation_candidates = list(candidates)
        return [state for state, _ in hosts]

    def work(states: list[Any]) -> None:
        survivors[:] = cls().filter_all(states, spec)

    seconds = timing.cpu_seconds(work, prepare, repeat)
    return seconds, [(s.host, s.allocation_candidates) for s in survivors]


def filters() -> None:
    timing.heading('The filter, 1,000 hosts')
    for all_unlike in False, True:
        for in_placement in False, True:
            hosts = _hosts(1000, in_placement, all_unlike)
            stock, expected = _filter(STOCK, hosts, 1)
            guard, passed = _filter(GUARD, hosts, 5)
            if passed != expected:
                raise AssertionError('the filters disagree')
            timing.show(
                ('no two hosts alike' if all_unlike else 'mixed fleet')
                + (', PCI in placement' if in_placement else ''),
                stock, guard, None if all_unlike else 0.01,
                f'{len(passed)} pass')

    timing.heading('Growth of the filter', '1,000', '10,000')
    hosts = _hosts(10000, False)
    timing.show('mixed fleet', _filter(GUARD, hosts[:1000], 5)[0],
                _filter(GUARD, hosts, 5)[0], 12)


def _one_pass(name: str, nodes: Any, spec: Any) -> dict[str, float]:
    CONF.clear_override('enabled_filters', 'filter_scheduler')
    enabled = [*CONF.filter_scheduler.enabled_filters, name,
               'NUMATopologyFilter']
    CONF.set_override('enabled_filters', enabled, 'filter_scheduler')
    with mock.patch.multiple(
        host_manager.HostManager, _init_aggregates=mock.DEFAULT,
        _init_instance_info=mock.DEFAULT, refresh_cells_caches=mock.DEFAULT,
    ):
        manager = host_manager.HostManager()
    phases, last = {}, time.process_time()

    def lap(phase: str) -> None:
        nonlocal last
        now = time.process_time()
        phases[phase], last = now - last, now

    hosts = [fleet.host_state(node) for node in nodes]
    lap('host states')
    for each in manager.enabled_filters:
        hosts = list(each.filter_all(hosts, spec))
        lap(type(each).__name__)
    manager.get_weighed_hosts(hosts, spec)
    lap('weighers')
    return phases


def whole_pass() -> None:
    CONF.set_override('available_filters', [
        'nova.scheduler.filters.all_filters',
        'nova_pci_guard.scheduler.PciGuardFilter'], 'filter_scheduler')
    # The fleet's heartbeats are as old as the run.
    CONF.set_override('service_down_time', 3600)
    nodes = fleet.nodes(1000, in_placement=False)
    timing.heading('A whole scheduling pass, 1,000 hosts')
    for numa in False, True:
        stock, guard = (_one_pass(cls.__name__, nodes, fleet.request(numa))
                        for cls in (STOCK, GUARD))
        total = sum(guard.values())
        timing.show('NUMA guest with a GPU' if numa else 'guest with a GPU',
                    sum(stock.values()), total)
        print('  with the guard: ' + ', '.join(
            f'{phase} {seconds / total:.0%}'
            for phase, seconds in sorted(guard.items(), key=lambda p: -p[1])
            if seconds / total >= 0.005))
