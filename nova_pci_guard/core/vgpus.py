"""Where mdevs disagree with placement, and which are safe to remove."""

from __future__ import annotations

import collections
from typing import Collection
from typing import Iterator
from typing import Mapping

from nova_pci_guard.core import capacity
from nova_pci_guard.core import findings
from nova_pci_guard.core import model

Code = findings.Code
Finding = findings.Finding
# Server -> the parents on which its allocation lacks an mdev, once for each.
Wants = Mapping[str, 'list[str]']


def find(
    host: model.Host,
    books: model.Books,
    policy: model.Policy,
    leased: Collection[str],
) -> Iterator[Finding]:
    uses = capacity.usage(host, books)
    wants: dict[str, list[str]] = collections.defaultdict(list)
    for parent, use in sorted(uses.items()):
        for uuid, count in use.unbacked.items():
            server = books.servers.get(uuid)
            if server and server.lives_here and not server.busy:
                wants[uuid] += [parent] * count

    yield from _parents(host, books, policy)
    # Each of these two takes the wants that it explains.
    yield from _unallocated(books, uses, wants)
    yield from _missing(host, books, wants)
    for uuid, parents in wants.items():
        if parents and uuid in host.domains:
            yield Finding(Code.SERVER_SHORT, uuid,
                          f'its domain has no mdev on {", ".join(parents)}',
                          server=uuid)
    yield from _mismatched(books)
    yield from _not_plugged(host, books)
    yield from _shared(host, books)
    yield from _unneeded(host, books, policy, uses, leased)


def _parents(
    host: model.Host, books: model.Books, policy: model.Policy
) -> Iterator[Finding]:
    unknown = {}
    for name, offer in sorted(books.offers.items()):
        parent = host.parents.get(name)
        quarantined = capacity.quarantined_as(host, name)
        if quarantined:
            yield Finding(Code.QUARANTINED, name, host.quarantine[quarantined],
                          target=quarantined)
        if parent is None:
            yield Finding(Code.PARENT_NOT_READY, name,
                          'libvirt does not list it as an mdev parent')
        elif parent.card and not capacity.card_limit(
                parent, offer.type, policy):
            unknown[parent.card] = offer.type
    for card, mdev_type in unknown.items():
        yield Finding(Code.CARD_LIMIT_UNKNOWN, card,
                      f'its driver states no limit for {mdev_type}',
                      target=mdev_type)


def _unallocated(
    books: model.Books, uses: Mapping[str, capacity.Usage], wants: Wants
) -> Iterator[Finding]:
    for parent, use in sorted(uses.items()):
        for mdev, domain in use.unallocated:
            if domain is None:
                yield Finding(Code.STRAY_HOLDER, mdev.uuid,
                              f'its vfio device on {parent} is open')
            elif wants.get(domain.uuid):
                allocated = wants[domain.uuid].pop(0)
                yield Finding(
                    Code.MDEV_WRONG_PARENT, mdev.uuid,
                    f'it is on {parent}, and the allocation on {allocated}',
                    domain.name, domain.uuid, allocated,
                    repairable=books.offers[allocated] == books.offers[parent]
                    and parent in books.vgpu_providers)
            else:
                yield Finding(Code.MDEV_UNALLOCATED, mdev.uuid,
                              f'the domain has no allocation on {parent}',
                              domain.name)


def _missing(
    host: model.Host, books: model.Books, wants: Wants
) -> Iterator[Finding]:
    for uuid, parents in wants.items():
        domain = host.domains.get(uuid)
        if domain is None or domain.running:
            continue
        ours = [d for d in domain.mdevs
                if d not in host.mdevs or host.mdevs[d].parent in books.offers]
        for device, parent in homes_for_absent(host, ours, parents):
            parents.remove(parent)
            state = 'inactive' if device in host.mdevs else 'gone'
            yield Finding(
                Code.MDEV_MISSING, device,
                f'it is {state}, and the allocation is on {parent}',
                domain.name, uuid, parent, repairable=parent in host.parents)


def homes_for_absent(
    host: model.Host, named: Collection[str], unbacked: list[str]
) -> list[tuple[str, str]]:
    """Pair a domain's absent mdevs with allocated parents that lack one."""
    last_seen = {
        uuid: host.mdevs[uuid].parent if uuid in host.mdevs
        else host.owned.get(uuid)
        for uuid in sorted(named)
        if uuid not in host.mdevs or not host.mdevs[uuid].active}
    # More absent than allocated means that some are not nova's: Cyborg's.
    all_ours = len(last_seen) <= len(unbacked)
    parents, pairs = list(unbacked), []
    for uuid in sorted(last_seen, key=lambda u: last_seen[u] not in unbacked):
        last = last_seen[uuid]
        if last in parents or (all_ours and parents):
            parent = str(last) if last in parents else parents[0]
            parents.remove(parent)
            pairs.append((uuid, parent))
    return pairs


def _not_plugged(host: model.Host, books: model.Books) -> Iterator[Finding]:
    for uuid, server in books.servers.items():
        domain = host.domains.get(uuid)
        if domain and domain.running and server.lives_here and not server.busy:
            for device in sorted(set(domain.mdevs) - domain.live):
                yield Finding(Code.SERVER_SHORT, device,
                              'the running guest lacks it', server=uuid)


def _mismatched(books: model.Books) -> Iterator[Finding]:
    allocated: collections.Counter[str] = collections.Counter()
    for provider in books.vgpu_providers.values():
        allocated.update(provider.allocations)
    for uuid, server in books.servers.items():
        if (server.lives_here and not server.busy
                and server.vgpus not in (None, allocated[uuid])):
            yield Finding(Code.FLAVOR_MISMATCH, uuid,
                          f'its flavor asks for {server.vgpus} vGPUs, and '
                          f'placement gives {allocated[uuid]}', server=uuid)


def _shared(host: model.Host, books: model.Books) -> Iterator[Finding]:
    for uuid in sorted(host.mdevs):
        holders = host.holders.get(uuid, [])
        for domain in holders[1:]:
            if domain.uuid in books.servers:
                yield Finding(Code.DEVICE_CONFLICT, uuid,
                              f'domain {domain.name} names it too',
                              holders[0].name, domain.uuid)


def _unneeded(
    host: model.Host,
    books: model.Books,
    policy: model.Policy,
    uses: Mapping[str, capacity.Usage],
    leased: Collection[str],
) -> Iterator[Finding]:
    for uuid, mdev in sorted(host.mdevs.items()):
        parent = host.parents.get(mdev.parent)
        if parent is None:
            continue
        offer = books.offers.get(mdev.parent)
        idle = is_idle(host, uuid, leased)
        owned = uuid in host.owned and policy.mdev_cleanup != 'off'
        what = f'{mdev.type} on {mdev.parent}'
        if offer is None or offer.type != mdev.type:
            if idle and owned:
                yield Finding(Code.MDEV_OBSOLETE, uuid,
                              f'nova no longer offers {what}', repairable=True)
            elif offer and mdev.active:
                yield Finding(Code.MDEV_OTHER_TYPE, uuid,
                              f'it is {what}, where nova offers {offer.type}')
        elif idle and (owned or policy.mdev_cleanup == 'all'):
            # It may be the one that an allocation is waiting for. And on a
            # card of unknown size, only its mdevs show that it is full.
            awaited = bool(uses[mdev.parent].unbacked)
            marks_limit = mdev.active and parent.card and not (
                capacity.card_limit(parent, mdev.type, policy))
            yield Finding(Code.MDEV_IDLE, uuid, f'no domain names this {what}',
                          repairable=not (awaited or marks_limit))


def is_idle(host: model.Host, uuid: str, leased: Collection[str]) -> bool:
    return not (uuid in host.holders or uuid in host.strays
                or uuid in host.incoming or uuid in leased)


def candidates(
    host: model.Host,
    parent: str,
    mdev_type: str,
    server: str,
    current: Collection[str],
    leased: Collection[str],
) -> list[str]:
    """The mdevs that a server could have on a parent, best first.

    Its own come first, even if they must be made again, so that the guest
    sees the same UUID. Then come idle ones, active before merely defined.
    """
    own = [
        uuid for uuid in current
        if uuid not in leased and uuid not in host.strays
        and all(d.uuid == server for d in host.holders.get(uuid, ()))
    ]
    here = {u: mdev for u, mdev in host.mdevs.items() if mdev.parent == parent}
    lost = [uuid for uuid in own if uuid not in host.mdevs]
    idle = [uuid for uuid, mdev in here.items() if uuid not in own
            and mdev.type == mdev_type and is_idle(host, uuid, leased)]
    return [
        *(uuid for uuid in own if uuid in here),
        *sorted(lost, key=lambda uuid: host.owned.get(uuid) != parent),
        *sorted(idle, key=lambda uuid: (not here[uuid].active, uuid)),
    ]
