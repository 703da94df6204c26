"""Keep devices out of the tracker's pools, without touching their rows.

A row marked unavailable, or a reservation in placement, would outlive the
guard. The pools are rebuilt from the rows at every start.
"""

from __future__ import annotations

from typing import Any
from typing import Collection
from typing import Mapping

from nova_pci_guard import compat


class Fence:

    def __init__(self) -> None:
        self._removed: set[str] = set()

    def apply(self, pci_tracker: Any, withheld: Collection[str]) -> bool:
        """Make the pools lack exactly these devices; say if they changed.

        Nova puts a PF back whenever one of its VFs is freed, so this works
        from what the pools hold now, not from what it did last time.
        """
        if not (withheld or self._removed):
            return False
        stats = pci_tracker.stats
        pooled = stats.get_free_devs()
        leaving = [device for device in pooled if device.address in withheld]
        for device in leaving:
            stats.remove_device(device)
            self._removed.add(device.address)

        released = self._removed.difference(withheld)
        self._removed -= released
        released -= {device.address for device in pooled}
        returning = [device for device in pci_tracker.pci_devs
                     if device.address in released and device.is_available()]
        for device in returning:
            stats.add_device(device)
        if returning:
            compat.relabel_pools(stats)
        return bool(leaving or returning)


def beyond_allocation(stats: Any, allocations: Mapping[str, Any]) -> set[str]:
    """The pooled devices that placement did not give to this move.

    Nova rebuilds a move's requests from the flavor and so loses the provider
    mapping. With these out of the pools it cannot pick wrongly.
    """
    pools = [pool for pool in stats.pools
             if pool.get('rp_uuid') and 'physical_network' not in pool]
    if not any(pool['rp_uuid'] in allocations for pool in pools):
        return set()
    beyond: set[str] = set()
    for pool in pools:
        share = allocations.get(pool['rp_uuid'], {}).get('resources', {})
        beyond.update(
            device.address for device in pool['devices'][sum(share.values()):])
    return beyond
