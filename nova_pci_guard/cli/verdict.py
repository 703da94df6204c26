"""The core's findings for a snapshot, with what happens next to each."""

from __future__ import annotations

import dataclasses
from typing import Any
from typing import Sequence

from nova_pci_guard.cli import outcome
from nova_pci_guard.cli import output
from nova_pci_guard.cli import snapshot
from nova_pci_guard.core import audit
from nova_pci_guard.core import findings

Code = findings.Code

# The driver falls back on its last good read of a source, but a command has
# none. These findings would then rest on nothing but the gap.
_NEEDS = {
    'nova': {Code.PCI_APPEARED, Code.MDEV_UNALLOCATED},
    'state file': {Code.MDEV_IDLE},
    'libvirt domains': {Code.MDEV_IDLE, Code.MDEV_OBSOLETE, Code.PCI_SURPLUS,
                        Code.SERVER_SHORT},
    'libvirt mdevs': {Code.MDEV_MISSING, Code.SERVER_SHORT},
    'libvirt mdev parents': {Code.PARENT_NOT_READY},
}
# The guard acts on these through its inventory, with no hold and no repair.
_IN_INVENTORY = {
    Code.CARD_LIMIT_UNKNOWN, Code.MDEV_IDLE, Code.MDEV_OTHER_TYPE,
    Code.MDEV_UNALLOCATED, Code.PARENT_NOT_READY, Code.QUARANTINED}


def find(taken: snapshot.Snapshot) -> list[findings.Finding]:
    """Unreadable sources first, then faults, then notices."""
    host = taken.host
    if 'libvirt domains' in host.errors:
        # A domain that we could not see may explain any of them.
        host = dataclasses.replace(host, strays={})
    unfounded = {code for source in taken.errors
                 for code in _NEEDS.get(source, ())}
    return sorted(
        (found for found in audit.compare(host, taken.books, taken.policy)
         if found.code not in unfounded),
        key=lambda f: (f.code is not Code.SOURCE_UNREADABLE,
                       not f.kind.is_fault, f.device, f.code.value))


def exit_code(found: Sequence[findings.Finding]) -> int:
    if any(f.code is Code.SOURCE_UNREADABLE for f in found):
        return outcome.UNKNOWN
    faulty = any(f.kind.is_fault for f in found)
    return outcome.FINDINGS if faulty else outcome.CLEAN


def inaction(taken: snapshot.Snapshot, code: Code) -> str | None:
    """Why the guard cannot be counted on for this code, if it cannot."""
    if taken.mode == snapshot.MODE_OFF:
        return 'the guard is off'
    if taken.mode == 'observe':
        return 'the guard is in observe mode'
    if taken.mode != 'enforce':
        return 'it is unknown whether the guard is on'
    if code in taken.policy.ignore:
        return f'[pci_guard] ignore lists {code.value}'
    return None


def _action(
    taken: snapshot.Snapshot, found: findings.Finding
) -> tuple[bool, str]:
    if found.code is Code.SOURCE_UNREADABLE:
        return False, 'Findings that need this source are left out.'
    if not (found.withhold or found.repairable or found.code in _IN_INVENTORY):
        return False, 'On this evidence, the guard only reports it.'
    hindrance = inaction(taken, found.code)
    if hindrance:
        return False, (f'When it enforces, the guard {found.kind.action}; '
                       f'but {hindrance}.')
    return True, f'The guard {found.kind.action}.'


def record(
    taken: snapshot.Snapshot, found: findings.Finding
) -> dict[str, Any]:
    handled, action = _action(taken, found)
    return {
        'code': found.code.value,
        'fault': found.kind.is_fault,
        'device': found.device,
        'holder': found.holder or None,
        'server': found.server or None,
        'evidence': found.evidence,
        'handled': handled,
        'action': action,
        'remedy': found.remedy,
    }


def show(taken: snapshot.Snapshot, found: Sequence[findings.Finding]) -> None:
    for finding in found:
        fields = record(taken, finding)
        print()
        output.say(str(finding), colour=(
            output.RED if finding.kind.is_fault else output.YELLOW))
        output.say(finding.kind.meaning, indent=4)
        output.say(fields['action'], indent=4)
        if not (fields['handled'] and finding.repairable):
            output.say(f'Remedy: {fields["remedy"]}', indent=4)
    print()
    output.say(_summary(found))


def _summary(found: Sequence[findings.Finding]) -> str:
    unread = [f.device for f in found if f.code is Code.SOURCE_UNREADABLE]
    faults = sum(f.kind.is_fault for f in found) - len(unread)
    notices = sum(not f.kind.is_fault for f in found)
    counts = f'{faults} fault(s), {notices} notice(s)'
    if unread:
        return f'Could not tell: {", ".join(unread)} unread. So far {counts}.'
    return f'{counts}.' if faults else f'Clean: {counts}.'
