"""The controller and the emulated host, as one cloud."""

import json
from typing import Any

from tests.rig import cloud
from tests.rig.compute import Compute
from tests.rig.controller import Controller
from tests.rig.devices import Devices
from tests.rig.host import Host
from tests.rig.progress import check
from tests.rig.progress import eventually
from tests.rig.progress import say
from tests.rig.progress import wait_for


class Rig:
    def __init__(self) -> None:
        self.controller = Controller()
        self.host = Host()
        self.compute = Compute(self.host)
        self.devices = Devices(self.host)
        self._host_is_mapped = False

    def start(self) -> None:
        say('starting the emulated host and the controller')
        self.host.power_on()
        self.controller.start()
        cloud.create_flavors()
        self.host.wait_until_up()
        self.compute.install()

    def stop(self) -> None:
        self.host.stop()
        self.controller.stop()

    def run_compute(self, guarded: bool = True) -> None:
        """Have nova-compute running, with or without the guard."""
        if self.compute.guarded != guarded:
            self.compute.start(guarded)
        if not self._host_is_mapped:
            self.controller.manage('cell_v2', 'discover_hosts', '--strict')
            self._host_is_mapped = True

    def power_cycle(self) -> None:
        """Leave nova-compute stopped, so that the caller can act first."""
        say('    power cycle')
        self.compute.kill()
        self.host.power_cycle()

    def tidy(self) -> None:
        """Leave the host empty for the next scenario."""
        cloud.delete(*cloud.Server.all())
        self.devices.release_all()
        self.devices.remove_mdevs()
        # When a delete overlaps an audit, nova frees only at the next one.
        wait_for('free PCI rows', lambda: not self.controller.pci_owners())
        if self.compute.guarded:
            wait_for('a clean report', lambda: not self.report()['findings'])

    def report(self) -> dict[str, Any]:
        """The guard's report to the scheduler."""
        text = wait_for(
            "the guard's report",
            lambda: self.controller.stats().get('pci_guard'),
        )
        return dict(json.loads(text))

    def expect_finding(self, code: str, count: int = 1) -> None:
        eventually(
            f'the guard reports {count} {code}',
            lambda: self.report()['findings'].get(code, 0),
            count,
        )

    def wait_for_audits(self, count: int) -> None:
        """Give the guard its chances to do something that it must not."""
        seen = {self.report()['at']}

        def enough() -> bool:
            seen.add(self.report()['at'])
            return len(seen) > count

        wait_for(f'{count} audits', enough)

    def expect_no_valid_host(self, flavor: str) -> None:
        """The scheduler refuses a server, so that no build can fail."""
        server = cloud.Server.create(flavor)
        check('it is refused', server.outcome(), 'No valid host was found')
        check(
            'it never reached the compute',
            server.uuid in self.compute.log(),
            False,
        )
