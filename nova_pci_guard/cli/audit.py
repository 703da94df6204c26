"""The audit command: every account of every device, then the findings."""

from __future__ import annotations

import argparse
import datetime
import itertools
import re
from typing import Any
from typing import Iterator

from nova_pci_guard.cli import devices
from nova_pci_guard.cli import outcome
from nova_pci_guard.cli import output
from nova_pci_guard.cli import snapshot
from nova_pci_guard.cli import verdict
from nova_pci_guard.core import findings

_UUID = re.compile(r'\b([0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b')


def run(args: argparse.Namespace) -> int:
    taken = read(args)
    if args.save is not None:
        snapshot.save(taken, args.save)
    found = verdict.find(taken)
    code = verdict.exit_code(found)
    rows = devices.Devices(taken).records(found)
    if output.for_people(args):
        output.say(headline(taken))
        output.table(list(_abridged(rows)),
                     ('card', 'device', *devices.ACCOUNTS),
                     {devices.UNKNOWN: output.YELLOW})
        for row in rows:
            # Only a device that nova would hand out has a finding for this.
            if row['device'] in taken.host.quarantine and (
                    findings.Code.QUARANTINED.value not in row['findings']):
                output.say('{device} is quarantined: {quarantine}'.format(
                    **row))
        if not (rows or taken.errors):
            output.say('This host has no passthrough devices.')
        verdict.show(taken, found)
    else:
        output.for_programs(args, {
            **header(taken), 'status': outcome.STATUS[code],
            'devices': rows,
            'findings': [verdict.record(taken, f) for f in found],
        }, rows, devices.COLUMNS)
    return code


def read(args: argparse.Namespace) -> snapshot.Snapshot:
    if args.snapshot is not None:
        return snapshot.load(args.snapshot)
    from nova_pci_guard.cli import bootstrap

    return bootstrap.this_compute(args).take_snapshot()


def header(taken: snapshot.Snapshot) -> dict[str, Any]:
    when = datetime.datetime.fromtimestamp(
        taken.taken_at, datetime.timezone.utc)
    return {
        'node': taken.node,
        'taken_at': f'{when:%Y-%m-%dT%H:%M:%SZ}',
        'mode': taken.mode,
        'report_age': (None if taken.reported_at is None
                       else max(0, taken.taken_at - taken.reported_at)),
    }


def headline(taken: snapshot.Snapshot) -> str:
    fields = header(taken)
    text = '{node} at {taken_at}. Guard: {mode}'
    if fields['report_age'] is not None:
        text += ', last audit {report_age} s before'
    return text.format(**fields) + '.'


def _abridged(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Seven columns fit only with short UUIDs, and cards as lspci has them."""
    for card, members in itertools.groupby(rows, lambda row: row['card']):
        label = re.sub('^0000:', '', card or '?')
        for row in members:
            short = {name: _UUID.sub(r'\1', output.as_text(row[name]))
                     for name in ('device', *devices.ACCOUNTS)}
            if row['kind'] == 'mdev':
                short['device'] = f'  {short["device"]}'
            yield {**short, 'card': label}
            label = ' '
