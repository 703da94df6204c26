"""The nova-pci-guard command, on the compute and on the controller."""

import json
from typing import Any

from tests.rig import hardware
from tests.rig import paths
from tests.rig.cloud import Server
from tests.rig.compute import AS_NOVA
from tests.rig.processes import Process
from tests.rig.progress import Failure
from tests.rig.progress import check
from tests.rig.progress import eventually
from tests.rig.rig import Rig

# Exit statuses.
CLEAN, FINDINGS = 0, 1


def audit(rig: Rig) -> None:
    """Under stock nova, audit finds a held device as the nova user."""
    rig.run_compute(guarded=False)
    server = Server.boot('both')
    (held,) = {hardware.VF_A, hardware.VF_B} - {*rig.controller.pci_owners()}
    holder = rig.devices.hold_in_domain(held)

    status, found = _on_compute(rig, 'audit --save /tmp/snapshot.json')
    check('audit has findings', status, FINDINGS)
    check(
        'it names the device and its holder',
        [(f['code'], f['device'], f['holder']) for f in found['findings']],
        [('pci-held', held, holder)],
    )
    check("it shows nova's server", server.uuid in str(found['devices']), True)

    rig.host.run('cp /tmp/snapshot.json /share')
    snapshot = str(paths.SHARE / 'snapshot.json')
    _, offline = _on_controller('audit', '--from', snapshot)
    check('the snapshot gives the same answer', offline == found, True)
    check('fleet shows no guard', _fleet()['status'], 'unguarded')


def fleet(rig: Rig) -> None:
    """With the guard on, fleet shows a held device."""
    rig.run_compute()
    rig.devices.hold_in_domain(hardware.VF_A)
    rig.expect_finding('pci-held')
    row = _fleet()
    check(
        'fleet shows it',
        (row['host'], row['status'], row['withheld'], row['findings']),
        ('compute1', 'findings', [hardware.VF_A], {'pci-held': 1}),
    )
    rig.devices.release(hardware.VF_A)
    eventually('and then a clean host', lambda: _fleet()['status'], 'clean')


def quarantine(rig: Rig) -> None:
    """The next build skips a quarantined device."""
    rig.run_compute()
    suspect, other = hardware.VF_B, hardware.VF_A
    status, _ = _on_compute(rig, f'quarantine {suspect} --reason ECC', user='')
    check('root quarantines a VF', status, CLEAN)
    server = Server.boot('vf')
    check('it has the other VF', rig.devices.of_guest(server.uuid), [other])
    rig.expect_no_valid_host('vf')

    status, _ = _on_compute(rig, f'release {suspect}')
    check('the nova user can release it', status, CLEAN)
    rig.expect_finding('quarantined', 0)
    check('the VF is on offer again', rig.controller.free_vfs(), 1)


def _on_compute(
    rig: Rig, arguments: str, user: str = AS_NOVA
) -> tuple[int, Any]:
    result = rig.host.attempt(
        f'{user} nova-pci-guard {arguments} -f json --timeout 120'
    )
    return result.status, _parse(result.stdout, result.stderr)


def _on_controller(*arguments: str) -> tuple[int, Any]:
    script = paths.SITE / 'bin' / 'nova-pci-guard'
    command = Process.python('command', script, *arguments, '-f', 'json')
    return command.wait(), _parse(command.output())


def _fleet() -> Any:
    _, found = _on_controller('fleet', '--config-file', 'nova.conf')
    (row,) = found['hosts']
    return row


def _parse(output: str, errors: str = '') -> Any:
    try:
        return json.loads(output)
    except ValueError:
        raise Failure(f'the command printed: {output}{errors}') from None
