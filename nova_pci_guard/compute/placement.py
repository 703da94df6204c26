"""What the guard reads from placement, and the two things that it writes."""

from __future__ import annotations

import collections
from typing import Any
from typing import Iterable
from typing import Mapping
from typing import NamedTuple

# The first with /reshaper.
_VERSION = '1.30'


class PlacementError(Exception):
    pass


class Move(NamedTuple):
    """One vGPU of a server, from one provider's UUID to another's."""

    server: str
    resource_class: str
    source: str
    target: str


class Placement:
    """The providers of one compute node. Every failure raises."""

    def __init__(self, client: Any, node: str) -> None:
        self._client = client
        self._node = node

    def _checked(self, response: Any, url: str) -> Any:
        if response is None or response.status_code >= 300:
            answer = 'nothing' if response is None else (
                f'{response.status_code} {" ".join(response.text.split())}')
            raise PlacementError(f'{url} answered {answer:.300}')
        return response

    def _get(self, url: str) -> Any:
        response = self._client.get(url, version=_VERSION)
        return self._checked(response, url).json()

    def _providers(self, query: str) -> Any:
        return self._get(f'/resource_providers?{query}')['resource_providers']

    def tree(self) -> dict[str, str]:
        """UUID -> name less the node's prefix; the root's name is empty."""
        prefix = f'{self._node}_'
        return {
            provider['uuid']: provider['name'][len(prefix):]
            for root in self._providers(f'name={self._node}')
            for provider in self._providers(f'in_tree={root["uuid"]}')
            if f'{provider["name"]}_'.startswith(prefix)
        }

    def usage(self, provider: str) -> dict[str, int]:
        """Consumer -> amount."""
        found = self._get(f'/resource_providers/{provider}/allocations')
        return {consumer: sum(share['resources'].values())
                for consumer, share in found['allocations'].items()}

    def allocations(self, server: str) -> Any:
        return self._get(f'/allocations/{server}')['allocations']

    def trim(self, server: str, provider: str, amount: int) -> None:
        url = f'/allocations/{server}'
        body = self._get(url)
        resources = body['allocations'][provider]['resources']
        if len(resources) != 1:
            raise PlacementError(
                f'{server} has several resource classes on {provider}')
        if amount:
            resources.update(dict.fromkeys(resources, amount))
        else:
            del body['allocations'][provider]
        self._checked(self._client.put(url, body, version=_VERSION), url)

    def traits(self, provider: str) -> set[str]:
        found = self._get(f'/resource_providers/{provider}/traits')
        return set(found['traits'])

    def move(self, moves: Iterable[Move]) -> None:
        """Move allocations into room that is reserved for them, atomically.

        Done in steps, the scheduler could take that room in between.
        """
        consumers: dict[str, Any] = {}
        inventories: dict[str, Any] = {}
        for move in moves:
            if move.server not in consumers:
                consumers[move.server] = self._get(
                    f'/allocations/{move.server}')
            if move.target not in inventories:
                inventories[move.target] = self._get(
                    f'/resource_providers/{move.target}/inventories')
            _shift(consumers[move.server]['allocations'], move)
            stock = inventories[move.target]['inventories'][
                move.resource_class]
            stock['reserved'] = max(0, stock['reserved'] - 1)
        body = {'inventories': inventories, 'allocations': consumers}
        self._checked(self._client.post('/reshaper', body, version=_VERSION),
                      '/reshaper')
        # The client would go on believing its copy of these inventories.
        self._client.clear_provider_cache()


def _shift(allocations: dict[str, Any], move: Move) -> None:
    for provider, change in (move.source, -1), (move.target, 1):
        amounts = collections.Counter(
            allocations.pop(provider, {}).get('resources', {}))
        amounts[move.resource_class] += change
        if amounts[move.resource_class] < 0:
            raise PlacementError(f'the allocation of {move.server} changed')
        if +amounts:
            allocations[provider] = {'resources': dict(+amounts)}


def vgpus_by_parent(
    allocations: Mapping[str, Any],
    tree: Mapping[str, str],
    classes: Iterable[str],
) -> dict[str, int] | None:
    """Parent -> vGPUs on this node, or None if the allocation does not say.

    It does not where it is all on other nodes, or predates a provider for
    each parent.
    """
    here = {tree[uuid]: sum(share['resources'].get(c, 0) for c in classes)
            for uuid, share in allocations.items() if uuid in tree}
    if not here or here.get(''):
        return None
    return {name: amount for name, amount in here.items() if amount}
