"""Give a guest exactly the PCI devices that its flavor and ports ask for."""

from __future__ import annotations

import contextlib
from typing import Any
from typing import Collection
from typing import Iterator

from nova import exception
from nova import objects
from oslo_log import log as logging

from nova_pci_guard.compute import books
from nova_pci_guard.compute import guard as guard_api
from nova_pci_guard.compute import ports
from nova_pci_guard.core import entitlement
from nova_pci_guard.core import findings
from nova_pci_guard.core import flavor

LOG = logging.getLogger(__name__)


class GuestPci:

    def __init__(self, driver: Any, guard: guard_api.Guard) -> None:
        self._driver = driver
        self._guard = guard
        self._node_id: int | None = None

    @contextlib.contextmanager
    def own_rows(
        self, context: Any, instance: Any, detaching: bool = False
    ) -> Iterator[None]:
        """Show nova only the rows that belong in the guest.

        The others come back afterwards: nova needs them to free them.

        :param detaching: also show surplus rows that the guest has now.
        """
        carried = shown = None
        with self._guard.errors.contained("check a server's rows"):
            if self._guard.policy.enforce and instance.pci_devices:
                carried = instance.pci_devices
                shown = self._entitled(context, instance, detaching)
        if shown is None:
            yield
            return
        _set_devices(instance, objects.PciDeviceList(objects=shown))
        try:
            yield
        finally:
            _set_devices(instance, carried)

    def _local_devices(self, context: Any, instance: Any) -> dict[str, Any]:
        if self._node_id is None:
            self._node_id = objects.ComputeNode.get_by_host_and_nodename(
                context.elevated(), self._guard.host, self._guard.node).id
        return {device.address: device for device in instance.pci_devices or ()
                if device.compute_node_id == self._node_id}

    def _entitled(
        self, context: Any, instance: Any, detaching: bool
    ) -> list[Any] | None:
        requests = books.requests(instance)
        if flavor.PCI_ALIAS in instance.flavor.extra_specs and all(
                request.for_port for request in requests):
            # Its requests are lost, so its rows are the better record.
            return None
        local = self._local_devices(context, instance)
        domain = self._guard.scanner.last.domains.get(instance.uuid)
        chosen = entitlement.for_flavor(
            requests, books.rows(local.values()).values(),
            domain.devices if domain else ())
        labels = {device: request.id for device, request in chosen.items()}
        port_requests = {r.id for r in requests if r.for_port}
        labels.update((device.address, device.request_id)
                      for device in local.values()
                      if device.request_id in port_requests)
        if detaching and chosen and labels.keys() != local.keys():
            label = next(iter(chosen.values())).id
            attached = self._guard.scanner.devices_of(instance.uuid)
            for device in attached.intersection(local):
                labels.setdefault(device, label)

        shown = []
        for device in instance.pci_devices:
            if local.get(device.address) is not device:
                _log_left_out(device, instance, "it is another host's")
            elif device.address not in labels:
                _log_left_out(device, instance, 'no request needs it')
            else:
                shown.append(device.obj_clone())
                shown[-1].request_id = labels[device.address]
        return shown

    def check_ports(
        self, context: Any, instance: Any, network_info: Any
    ) -> None:
        """A port's binding, not its row, decides which VF the guest gets."""
        # Not contained: in a build this waits for neutron, and raises its
        # error only once. Swallowed, the guest would start with no ports.
        bound = ports.addresses(network_info)
        wrong = None
        with self._guard.errors.contained("check a server's ports"):
            if bound and self._guard.policy.acts_on(
                    findings.Code.PORT_MISBOUND):
                wrong = self._misbound(context, instance, bound)
        if wrong:
            raise exception.ComputeResourcesUnavailable(
                reason=f'{wrong}. The guard binds it anew within two '
                       f'periodic passes; try again then')

    def _misbound(
        self, context: Any, instance: Any, bound: dict[str, str | None]
    ) -> str | None:
        local = self._local_devices(context, instance)
        by_request = {d.request_id: d.address for d in local.values()}
        for request in books.requests(instance):
            slot = bound.get(request.port or '')
            if slot and slot not in local and request.id in by_request:
                return (f'port {request.port} is bound to {slot}, but the '
                        f"server's VF is {by_request[request.id]}")
        return None

    def keep_defined(self, instance: Any, vifs: Any, why: str) -> None:
        """Put these ports' VFs, if the guest has them, in its definition."""
        slots = set(ports.addresses(vifs).values())
        if not (slots and self._guard.policy.enforce):
            return
        with self._guard.errors.contained("restore a domain's definition"):
            scanner = self._guard.scanner
            hypervisor = self._driver.hypervisor()
            if hypervisor.domain(instance.uuid) is None:
                return
            defined = hypervisor.defined_devices(instance.uuid)
            for name, xml in hypervisor.live_devices(instance.uuid).items():
                if name not in defined and slots & {
                        name, scanner.link_address(name)}:
                    hypervisor.define_device(instance.uuid, xml)
                    LOG.info('Put %s, held by %s, back in its definition: %s.',
                             name, instance.uuid, why)


def _set_devices(instance: Any, devices: Collection[Any] | None) -> None:
    instance.pci_devices = devices
    instance.obj_reset_changes(['pci_devices'])


def _log_left_out(device: Any, instance: Any, reason: str) -> None:
    LOG.warning('Left %s out of the guest of %s: %s.',
                device.address, instance.uuid, reason)
