"""How many vGPUs each parent can really give."""

from __future__ import annotations

import collections
import dataclasses
from typing import Mapping

from nova_pci_guard.core import address
from nova_pci_guard.core import findings
from nova_pci_guard.core import model

Code = findings.Code


@dataclasses.dataclass
class Usage:
    """One parent's mdevs of the configured type, set against placement."""

    allocated: int = 0
    active: int = 0
    inactive: int = 0
    # Held beyond the holder's allocation here; None is a stray process.
    unallocated: list[tuple[model.Mdev, model.Domain | None]] = (
        dataclasses.field(default_factory=list))
    # Server -> how much of its allocation here has no mdev behind it.
    unbacked: dict[str, int] = dataclasses.field(default_factory=dict)


def usage(host: model.Host, books: model.Books) -> dict[str, Usage]:
    found = {}
    for parent in books.offers:
        allocations = dict(books.allocations_on(parent))
        found[parent] = Usage(sum(allocations.values()), unbacked=allocations)
    for uuid, mdev in sorted(host.mdevs.items()):
        if mdev.parent not in found:
            continue
        use = found[mdev.parent]
        configured = mdev.type == books.offers[mdev.parent].type
        if not mdev.active:
            use.inactive += configured
            continue
        use.active += configured
        holders = host.holders.get(uuid, [])
        entitled = [d for d in holders if use.unbacked.get(d.uuid)]
        if entitled:
            use.unbacked[entitled[0].uuid] -= 1
        elif configured and (holders or uuid in host.strays):
            use.unallocated.append((mdev, holders[0] if holders else None))
    for use in found.values():
        use.unbacked = {s: n for s, n in use.unbacked.items() if n}
    return found


def card_limit(
    parent: model.Parent, mdev_type: str, policy: model.Policy
) -> int | None:
    return policy.card_limits.get(mdev_type, parent.card_limits.get(mdev_type))


def quarantined_as(host: model.Host, parent: str) -> str | None:
    """The name under which a parent is quarantined: its own or its card's."""
    known = host.parents.get(parent)
    names = address.parse(parent) or parent, known.card if known else None
    return next((name for name in names if name in host.quarantine), None)


def _closed(host: model.Host, parent: str, policy: model.Policy) -> bool:
    if parent not in host.parents:
        return policy.acts_on(Code.PARENT_NOT_READY)
    return (quarantined_as(host, parent) is not None
            and policy.acts_on(Code.QUARANTINED))


def _taken(use: Usage, policy: model.Policy) -> int:
    return sum(
        policy.acts_on(Code.MDEV_UNALLOCATED if domain else Code.STRAY_HOLDER)
        for _, domain in use.unallocated)


def inventories(
    counted: Mapping[str, int],
    host: model.Host,
    books: model.Books,
    policy: model.Policy,
) -> dict[str, tuple[int, int]]:
    """Parent -> (total, reserved), given the totals that nova counted.

    A provider that has no room is kept and fully reserved. Nova would delete
    it with the operator's traits, or, in older releases, leave it on offer.
    """
    uses = usage(host, books)
    usable = {}
    for parent, use in uses.items():
        if not counted.get(parent) and parent not in books.vgpu_providers:
            continue
        if _closed(host, parent, policy):
            # No lower: placement will not let a server migrate off a provider
            # that is over its capacity.
            usable[parent] = use.allocated
        else:
            # Nova counts mere definitions as if they took up room.
            real = max(counted.get(parent, 0) - use.inactive, use.allocated)
            usable[parent] = max(0, real - _taken(use, policy))
    _share_cards(usable, uses, host, books, policy)

    result = {}
    for parent, amount in usable.items():
        total = max(counted.get(parent, 0), uses[parent].allocated, 1)
        result[parent] = total, total - amount
    return result


def _share_cards(
    usable: dict[str, int],
    uses: Mapping[str, Usage],
    host: model.Host,
    books: model.Books,
    policy: model.Policy,
) -> None:
    """Spread what a card has left over its VFs, lowest address first."""
    cards = collections.defaultdict(list)
    for name, offer in sorted(books.offers.items()):
        parent = host.parents.get(name)
        limit = parent and card_limit(parent, offer.type, policy)
        if parent and parent.card and limit:
            cards[parent.card, offer.type, limit].append(name)
    for (_, _, limit), names in cards.items():
        taken = {name: _taken(uses[name], policy) for name in names}
        committed = {
            name: max(uses[name].active, uses[name].allocated + taken[name])
            for name in names}
        spare = max(0, limit - sum(committed.values()))
        for name in names:
            if name in usable:
                own = min(usable[name], committed[name] - taken[name])
                share = min(spare, usable[name] - own)
                usable[name] = own + share
                spare -= share


def ceilings(
    host: model.Host, books: model.Books, policy: model.Policy
) -> dict[str, int]:
    """Provider UUID -> the most that it can give, where that is cut short.

    Unlike a free count, this stays true as servers come and go.
    """
    found = {}
    for name, use in usage(host, books).items():
        provider = books.vgpu_providers.get(name)
        taken = _taken(use, policy)
        if provider and _closed(host, name, policy):
            found[provider.uuid] = 0
        elif provider and taken and name in host.parents:
            room = host.parents[name].room.get(books.offers[name].type, 0)
            found[provider.uuid] = room + use.active - taken
    return found
