"""The scenarios, in an order that restarts nova-compute least often."""

from collections.abc import Callable

from tests.rig.rig import Rig
from tests.rig.scenarios import command
from tests.rig.scenarios import faults
from tests.rig.scenarios import mdevs
from tests.rig.scenarios import pci

SCENARIOS: dict[str, Callable[[Rig], None]] = {
    scenario.__name__.replace('_', '-'): scenario
    for scenario in (
        command.audit,
        mdevs.foreign_parent,
        command.fleet,
        command.quarantine,
        pci.foreign_domain,
        pci.plain_qemu,
        pci.iommu_group,
        mdevs.mdev_cleanup,
        mdevs.wrong_parent,
        faults.libvirt_restart,
        faults.killed_build,
        faults.power_cycle,
    )
}
