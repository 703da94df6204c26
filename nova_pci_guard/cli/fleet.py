"""The fleet command: what every compute in every cell last reported."""

from __future__ import annotations

import argparse
import collections
from concurrent import futures
import functools
from typing import Any
from typing import Iterator
from typing import Mapping

from oslo_utils import timeutils

from nova_pci_guard.cli import bootstrap
from nova_pci_guard.cli import deadline
from nova_pci_guard.cli import outcome
from nova_pci_guard.cli import output
from nova_pci_guard.core import findings
from nova_pci_guard.core import report

COLUMNS = ('cell', 'host', 'node', 'status', 'guard', 'mode', 'report_age',
           'withheld_count', 'withheld', 'findings', 'error')
# Worst first.
STATUSES = ('cell-down', 'degraded', 'stale', 'unreadable', 'findings',
            'unguarded', 'clean')
_COLOURS = {**dict.fromkeys(STATUSES, output.YELLOW), 'clean': output.GREEN,
            'findings': output.RED, 'cell-down': output.RED}
_NOTICES = {
    code.value for code, kind in findings.KINDS.items() if not kind.is_fault}
_WITHHELD_SHOWN = 3


def run(args: argparse.Namespace) -> int:
    config = bootstrap.load_config('nova-scheduler', args.config)
    bootstrap.use_databases()
    rows = worst_first([
        row for row in _survey(args.timeout, config.pci_guard.report_max_age)
        if not (args.guarded_only and row['status'] == 'unguarded')])
    code = exit_code(rows)
    if output.for_people(args):
        show(rows)
    else:
        output.for_programs(
            args, {'status': outcome.STATUS[code], 'hosts': rows}, rows,
            COLUMNS)
    return code


def _survey(seconds: float, max_age: int) -> Iterator[dict[str, Any]]:
    from nova import context as nova_context
    from nova import objects

    context = nova_context.get_admin_context()

    def nodes_of(cell: Any) -> Any:
        with nova_context.target_cell(context, cell) as targeted:
            return objects.ComputeNodeList.get_all(targeted)

    try:
        cells = deadline.within(
            seconds, 'it', lambda: objects.CellMappingList.get_all(context))
    except Exception as exc:
        raise outcome.CommandError(
            f'cannot read the API database: {outcome.cause(exc)}') from exc
    # Nova's scatter_gather_cells would keep us from exiting on a stuck cell.
    asked = {deadline.start(functools.partial(nodes_of, cell)):
             cell.name or cell.uuid for cell in cells if not cell.is_cell0()}
    answered = futures.wait(asked, seconds).done
    now = int(timeutils.utcnow_ts())
    for answer, cell in asked.items():
        error = (answer.exception() if answer in answered
                 else deadline.NoAnswer('its database', seconds))
        if error:
            yield {**dict.fromkeys(COLUMNS), 'cell': cell,
                   'status': 'cell-down', 'error': outcome.cause(error)}
            continue
        for node in answer.result():
            yield {**dict.fromkeys(COLUMNS), 'cell': cell, 'host': node.host,
                   'node': node.hypervisor_hostname,
                   **judge(node.stats or {}, now, max_age)}


def judge(stats: Mapping[str, str], now: int, max_age: int) -> dict[str, Any]:
    """The columns that a compute node's stats fill."""
    if report.KEY not in stats:
        return {'status': 'unguarded'}
    try:
        found = report.decode(stats[report.KEY])
    except report.UnreadableReport as exc:
        return {'status': 'unreadable', 'error': f'its report is {exc.cause}'}
    age = max(0, now - found.at)
    if age > max_age:
        status = 'stale'
    elif found.degraded:
        status = 'degraded'
    else:
        status = 'findings' if _faults(found.findings) else 'clean'
    return {
        'status': status, 'guard': found.guard, 'mode': found.mode,
        'report_age': age, 'withheld_count': found.withheld_count,
        'withheld': list(found.withheld), 'findings': dict(found.findings)}


def _faults(counts: Mapping[str, int] | None) -> int:
    """A code from a newer release counts as a fault."""
    return sum(n for code, n in (counts or {}).items() if code not in _NOTICES)


def worst_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (
        STATUSES.index(row['status']), -_faults(row['findings']),
        row['cell'], row['node'] or ''))


def exit_code(rows: list[dict[str, Any]]) -> int:
    statuses = {row['status'] for row in rows}
    if not statuses or statuses - {'findings', 'clean'}:
        return outcome.UNKNOWN
    return outcome.FINDINGS if 'findings' in statuses else outcome.CLEAN


def show(rows: list[dict[str, Any]]) -> None:
    output.table(
        [_abridged(row) for row in rows],
        ('cell', 'host', 'status', 'guard', 'age', 'withheld', 'findings'),
        _COLOURS)
    for row in rows:
        if row['error']:
            name = row['node'] or f'Cell {row["cell"]}'
            output.say(f'{name}: {row["error"]}')
    counts = collections.Counter(row['status'] for row in rows)
    output.say(', '.join(f'{n} {status}' for status, n in counts.items())
               or 'No computes were found.')


def _abridged(row: dict[str, Any]) -> dict[str, Any]:
    if row['guard'] is None:
        return {**row, 'age': None}
    shown = row['withheld'][:_WITHHELD_SHOWN]
    more = row['withheld_count'] - len(shown)
    return {
        **row,
        'guard': output.Lines([row['guard'], row['mode']]),
        'age': _duration(row['report_age']),
        'withheld': output.Lines([*shown, f'+{more} more'] if more else shown),
        'findings': output.Lines(
            f'{code}={count}' for code, count in row['findings'].items()),
    }


def _duration(seconds: int) -> str:
    for unit, size in ('d', 86400), ('h', 3600), ('m', 60):
        if seconds >= 2 * size:
            return f'{seconds // size}{unit}'
    return f'{seconds}s'
