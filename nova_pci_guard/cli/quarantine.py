"""The quarantine and release commands. The driver reads what they write."""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import Iterator
from typing import Mapping

from oslo_config import cfg

from nova_pci_guard.cli import account
from nova_pci_guard.cli import bootstrap
from nova_pci_guard.cli import devices
from nova_pci_guard.cli import outcome
from nova_pci_guard.cli import output
from nova_pci_guard.cli import snapshot
from nova_pci_guard.cli import verdict
from nova_pci_guard.core import findings
from nova_pci_guard.host import state

MAX_REASON = 255
_COLUMNS = ('device', 'reason')


def add_or_list(args: argparse.Namespace) -> int:
    return _list(args) if args.list else _add(args)


def _list(args: argparse.Namespace) -> int:
    state_file = bootstrap.this_compute(args).state_file
    with _plain_errors():
        quarantined = state_file.read().quarantine
    if output.for_people(args) and not quarantined:
        output.say('No device is quarantined.')
    else:
        _show(args, quarantined)
    return outcome.CLEAN


def _add(args: argparse.Namespace) -> int:
    reason = (args.reason or '').strip()
    if not 0 < len(reason) <= MAX_REASON:
        raise outcome.CommandError(
            f'say why with --reason, in 1 to {MAX_REASON} characters')
    output.check_columns(args, _COLUMNS)
    compute = bootstrap.this_compute(args)
    taken = compute.take_snapshot()
    device = _schedulable(taken, args.device)
    with editing(compute.state_file, cfg.CONF.state_path) as stored:
        earlier = stored.quarantine.get(device)
        stored.quarantine[device] = reason

    if output.for_people(args):
        output.say(f'Quarantined {device}: {reason}')
        if earlier not in (None, reason):
            output.say(f'This replaces the reason: {earlier}')
        for name in _guests_on(taken, device):
            output.say(f'Domain {name} keeps what it has of the device.')
    else:
        _show(args, {device: reason})
    hindrance = verdict.inaction(taken, findings.Code.QUARANTINED)
    if hindrance:
        output.warn(f'nova may still hand the device out: {hindrance}.')
    return outcome.CLEAN


def release(args: argparse.Namespace) -> int:
    output.check_columns(args, _COLUMNS)
    state_file = bootstrap.this_compute(args).state_file
    device = devices.canonical(args.device)
    with editing(state_file, cfg.CONF.state_path) as stored:
        reason = stored.quarantine.pop(device, None)
    if reason is None:
        raise outcome.CommandError(
            f'{device} is not quarantined; see quarantine --list')
    if output.for_people(args):
        output.say(f'Released {device}, which was quarantined: {reason}')
    else:
        _show(args, {device: reason})
    return outcome.CLEAN


def _schedulable(taken: snapshot.Snapshot, text: str) -> str:
    """Refuse a name that would take nothing out: it is likely a typo."""
    device, known = devices.canonical(text), devices.Devices(taken)
    books = taken.books
    offered = {*books.rows, *books.unlisted,
               *map(devices.canonical, books.offers)}
    if device in offered or device in map(known.pf, offered):
        return device
    parent = known.parent(device.lower())
    if parent:
        raise outcome.CommandError(
            f'{device} is an mdev; quarantine its parent, {parent}')
    if taken.errors:
        raise outcome.CommandError(
            f'cannot tell whether nova offers {device}: ' + '; '.join(
                f'{source}: {cause}'
                for source, cause in taken.errors.items()))
    raise outcome.CommandError(
        f'nova offers no PCI device or mdev parent {device} on {taken.node}; '
        f'audit lists them')


def _guests_on(taken: snapshot.Snapshot, device: str) -> list[str]:
    known = devices.Devices(taken)
    return sorted({
        domain.name for held, domains in taken.host.holders.items()
        for function in [known.parent(held) or held]
        if device in (function, known.pf(function)) for domain in domains})


@contextlib.contextmanager
def editing(
    state_file: state.StateFile, state_path: str
) -> Iterator[state.State]:
    """Edit so that nova-compute can do so next."""
    if not os.path.isdir(state_path):
        raise outcome.CommandError(
            f'state_path {state_path} is not a directory; give the config '
            f'files that nova-compute has')
    with contextlib.ExitStack() as stack:
        stack.enter_context(_plain_errors())
        # Root hands its files to the owner of state_path. That is no help
        # where root is the owner, and nova writes there through a group.
        if os.stat(state_path).st_uid == 0:
            with account.as_nova(state_path):
                shared = account.can_write(state_path)
            if shared:
                stack.enter_context(account.as_nova(state_path))
        yield stack.enter_context(state_file.edit())


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except state.StateError as exc:
        raise outcome.CommandError(str(exc)) from exc


def _show(args: argparse.Namespace, quarantined: Mapping[str, str]) -> None:
    rows = [dict(zip(_COLUMNS, each)) for each in sorted(quarantined.items())]
    output.for_programs(args, {'devices': rows}, rows, _COLUMNS)
