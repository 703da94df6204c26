"""What a user or an operator does through nova's and placement's APIs."""

from typing import Any

import requests

from tests.rig import controller
from tests.rig import hardware
from tests.rig.progress import Failure
from tests.rig.progress import say
from tests.rig.progress import wait_for
from tests.rig.services import stubs

FLAVORS = {
    'vf': {'pci_passthrough:alias': 'vf:1'},
    'card': {'pci_passthrough:alias': 'card:1'},
    'vgpu': {'resources:VGPU': '1'},
    'both': {'pci_passthrough:alias': 'vf:1', 'resources:VGPU': '1'},
}


def _call(url: str, version: str, method: str, body: object) -> Any:
    with requests.Session() as session:
        session.trust_env = False  # No proxy.
        response = session.request(
            method,
            url,
            json=body,
            timeout=300,
            headers={
                'OpenStack-API-Version': version,
                'X-Auth-Token': 'admin',
                'X-User-Id': 'admin',
                'X-Project-Id': 'admin',
                'X-Roles': 'admin,manager,member,reader',
            },
        )
    if not response.ok:
        raise Failure(f'{method} {url}: {response.text}')
    return response.json() if response.content else None


def nova(path: str, method: str = 'GET', body: object = None) -> Any:
    url = f'http://127.0.0.1:{controller.NOVA_PORT}/v2.1{path}'
    return _call(url, 'compute 2.90', method, body)


def placement(path: str, method: str = 'GET', body: object = None) -> Any:
    url = f'http://127.0.0.1:{controller.PLACEMENT_PORT}/placement{path}'
    return _call(url, 'placement 1.36', method, body)


def create_flavors() -> None:
    for name, specs in FLAVORS.items():
        flavor = {'id': name, 'name': name, 'ram': 32, 'vcpus': 1, 'disk': 1}
        nova('/flavors', 'POST', {'flavor': flavor})
        nova(f'/flavors/{name}/os-extra_specs', 'POST', {'extra_specs': specs})


def compute_status() -> str:
    (service,) = nova('/os-services?binary=nova-compute')['services']
    return str(service['status'])


def gpu_providers() -> dict[str, str]:
    """The UUID of each GPU's resource provider."""
    return {
        gpu: provider['uuid']
        for provider in placement('/resource_providers')['resource_providers']
        for gpu in hardware.GPUS
        if provider['name'].endswith(hardware.libvirt_name(gpu))
    }


def reserved_vgpus(gpu: str) -> int:
    path = f'/resource_providers/{gpu_providers()[gpu]}/inventories/VGPU'
    return int(placement(path)['reserved'])


class Server:
    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self._path = f'/servers/{uuid}'

    @classmethod
    def create(cls, flavor: str) -> 'Server':
        say(f'    creating a {flavor} server')
        request = {
            'name': flavor,
            'flavorRef': flavor,
            'imageRef': stubs.IMAGE_ID,
            'networks': 'none',
        }
        created = nova('/servers', 'POST', {'server': request})
        return cls(created['server']['id'])

    @classmethod
    def boot(cls, flavor: str) -> 'Server':
        """Create a server, which must become active."""
        server = cls.create(flavor)
        server.reach('ACTIVE')
        return server

    @classmethod
    def all(cls) -> list['Server']:
        return [cls(server['id']) for server in nova('/servers')['servers']]

    def outcome(self) -> str:
        """Once no task runs: the status, or the first words of the fault."""

        def settled() -> Any:
            server = nova(self._path)['server']
            busy = server['OS-EXT-STS:task_state']
            return None if busy or server['status'] == 'BUILD' else server

        server = wait_for(f'server {self.uuid} to settle', settled)
        if server['status'] == 'ERROR' and 'fault' in server:
            return str(server['fault']['message']).split('.')[0]
        return str(server['status'])

    def reach(self, status: str) -> None:
        if (outcome := self.outcome()) != status:
            raise Failure(f'server {self.uuid} is not {status}: {outcome}')

    def start(self) -> None:
        """Start it as after a host reboot, whatever nova thinks its state."""
        self.outcome()
        nova(f'{self._path}/action', 'POST', {'reboot': {'type': 'HARD'}})
        self.reach('ACTIVE')

    def allocated_gpus(self) -> list[str]:
        allocations = placement(f'/allocations/{self.uuid}')['allocations']
        return [
            gpu for gpu, uuid in gpu_providers().items() if uuid in allocations
        ]


def delete(*servers: Server) -> None:
    uuids = {server.uuid for server in servers}
    for uuid in uuids:
        nova(f'/servers/{uuid}', 'DELETE')
    wait_for(
        'servers to be deleted',
        lambda: uuids.isdisjoint(server.uuid for server in Server.all()),
    )
