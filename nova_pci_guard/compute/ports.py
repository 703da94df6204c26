"""SR-IOV ports, as neutron has them."""

from __future__ import annotations

from typing import Any

from nova.network import model as network_model
from nova.network import neutron
from oslo_concurrency import lockutils

from nova_pci_guard.core import model


class RebindRefused(Exception):
    pass


def addresses(network_info: Any) -> dict[str, str | None]:
    """Port -> the PCI address that nova believes it bound to."""
    return {
        vif['id']: (vif.get('profile') or {}).get('pci_slot')
        for vif in network_info or ()
        if vif.get('vnic_type') in network_model.VNIC_TYPES_SRIOV
    }


def is_being_changed(server: str, port: str) -> bool:
    """An attach or detach sets no task_state; only its lock shows it."""
    semaphore = lockutils.internal_lock(f'interface-{server}-{port}')
    if semaphore.acquire(blocking=False):
        semaphore.release()
        return False
    return True


class PortReader:
    """Asks neutron about a server once per change, not once per audit."""

    def __init__(self) -> None:
        self._verified: dict[str, object] = {}

    def keep_only(self, servers: set[str]) -> None:
        self._verified = {
            uuid: seen for uuid, seen in self._verified.items()
            if uuid in servers}

    def read(
        self, context: Any, instance: Any, expected: dict[str, str | None]
    ) -> tuple[model.Port, ...]:
        """:param expected: port -> address, according to requests and rows."""
        cached = addresses(instance.get_network_info())
        if not (cached or expected):
            return ()
        agreed = tuple(model.Port(*port) for port in sorted(expected.items()))
        state = instance.updated_at, instance.vm_state, cached, expected
        if self._verified.pop(instance.uuid, None) != state:
            ports = _from_neutron(context, instance)
            if ports != agreed:
                return ports
        self._verified[instance.uuid] = state
        return agreed


def _from_neutron(context: Any, instance: Any) -> tuple[model.Port, ...]:
    client = neutron.get_client(context, admin=True)
    listed = client.list_ports(device_id=instance.uuid)['ports']
    return tuple(
        model.Port(port['id'],
                   neutron.get_binding_profile(port).get('pci_slot'),
                   port.get('binding:host_id') == instance.host)
        for port in sorted(listed, key=lambda port: port['id'])
        if port.get('binding:vnic_type') in network_model.VNIC_TYPES_SRIOV
    )


def rebind(context: Any, instance: Any, port_id: str, device: Any) -> None:
    api = neutron.API()
    client = neutron.get_client(context, admin=True)
    port = client.show_port(port_id)['port']
    profile = dict(neutron.get_binding_profile(port))
    if port.get('device_id') != instance.uuid:
        raise RebindRefused(f'port {port_id} is no longer attached')
    if profile.get('allocation') and (
            port.get('binding:host_id') != instance.host):
        raise RebindRefused(
            f"port {port_id} has a bandwidth allocation on another host's "
            f'provider, which only a migration maps anew')
    profile.update(api._get_pci_device_profile(device))
    client.update_port(port_id, {'port': {
        'binding:host_id': instance.host, 'binding:profile': profile}})
    api.get_instance_nw_info(context, instance, force_refresh=True)
