"""PCI devices that nova thinks free, and that are not."""

from collections.abc import Callable

from tests.rig import hardware
from tests.rig.cloud import Server
from tests.rig.progress import check
from tests.rig.rig import Rig


def foreign_domain(rig: Rig) -> None:
    """A domain that is not nova's holds a VF."""
    _held(
        rig,
        rig.devices.hold_in_domain,
        'pci-held',
        held=hardware.VF_A,
        free=hardware.VF_B,
    )


def plain_qemu(rig: Rig) -> None:
    """A QEMU that libvirt does not know holds a VF."""
    # The other way round, so that nova's own choice is wrong in one of them.
    _held(
        rig,
        rig.devices.hold_in_qemu,
        'stray-holder',
        held=hardware.VF_B,
        free=hardware.VF_A,
    )


def iommu_group(rig: Rig) -> None:
    """Two functions of one IOMMU group never go to two servers."""
    rig.run_compute()
    # At once, so that the second claim comes before the first domain.
    servers = [Server.create('card'), Server.create('card')]
    check(
        'one of two simultaneous servers is built',
        [server.outcome() for server in servers].count('ACTIVE'),
        1,
    )
    rig.expect_finding('pci-shared-group')
    check('nova gave out one function', len(rig.controller.pci_owners()), 1)
    check('no guest failed to start', rig.compute.failed_spawns(), 0)
    rig.expect_no_valid_host('card')


def _held(
    rig: Rig, hold: Callable[[str], object], code: str, held: str, free: str
) -> None:
    rig.run_compute()
    hold(held)
    first = Server.boot('vf')
    check('it has the other VF', rig.devices.of_guest(first.uuid), [free])
    rig.expect_finding(code)
    rig.expect_no_valid_host('vf')

    rig.devices.release(held)
    rig.expect_finding(code, 0)
    last = Server.boot('vf')
    check('the VF has returned', rig.devices.of_guest(last.uuid), [held])
    check('no guest failed to start', rig.compute.failed_spawns(), 0)
