"""One row for each device, with what each account says of it."""

from __future__ import annotations

import collections
from typing import Any
from typing import Sequence

from nova_pci_guard.cli import snapshot
from nova_pci_guard.core import address
from nova_pci_guard.core import findings
from nova_pci_guard.core import model

ACCOUNTS = ('nova', 'placement', 'neutron', 'libvirt', 'kernel')
COLUMNS = ('card', 'device', 'kind', *ACCOUNTS, 'quarantine', 'findings')
UNKNOWN = 'unknown'


def canonical(text: str) -> str:
    """A PCI mdev parent goes by its address, as any other PCI device."""
    return address.parse(text) or text.strip()


class Devices:
    """An account's answer is None where it has nothing to say."""

    def __init__(self, taken: snapshot.Snapshot) -> None:
        host, books = self._host, self._books = taken.host, taken.books
        self._unread = taken.errors
        self._parents = {
            canonical(name): name for name in (
                *books.offers, *(m.parent for m in host.mdevs.values()),
                *(name for name in host.parents if 'placement' in books.errors
                  or canonical(name) in host.quarantine))}
        self._pci_providers = {p.uuid: p for p in books.pci_providers}
        self._ports = collections.defaultdict(list)
        for server in books.servers.values():
            for port in server.ports or ():
                if port.bound_here:
                    self._ports[port.address].append(port.id)
        self.names = {*books.rows, *books.unlisted, *self._parents,
                      *host.mdevs, *host.holders, *host.strays,
                      *host.quarantine}

    def records(
        self, found: Sequence[findings.Finding]
    ) -> list[dict[str, Any]]:
        """By card, with each mdev below its parent."""
        codes = collections.defaultdict(list)
        for finding in found:
            codes[canonical(finding.device)].append(finding.code.value)
        ordered = sorted(self.names, key=lambda name: (
            self.card(name) or '~', self.parent(name) or name,
            self.kind(name) == 'mdev', name))
        return [{**self.record(name), 'findings': codes[name]}
                for name in ordered]

    def record(self, device: str) -> dict[str, Any]:
        return {
            'card': self.card(device),
            'device': device,
            'kind': self.kind(device),
            'nova': self._nova(device),
            'placement': self._placement(device),
            'neutron': self._neutron(device),
            'libvirt': self._libvirt(device),
            'kernel': self._kernel(device),
            'quarantine': (UNKNOWN if 'state file' in self._unread
                           else self._host.quarantine.get(device)),
        }

    def kind(self, device: str) -> str:
        if device in self._parents:
            return 'parent'
        if address.is_pci(device):
            return 'pci'
        return 'parent' if device in self._host.quarantine else 'mdev'

    def libvirt_name(self, parent: str) -> str:
        return self._parents.get(parent, parent)

    def parent(self, device: str) -> str | None:
        """That of an mdev; the state file remembers a lost one's."""
        mdev = self._host.mdevs.get(device)
        name = mdev.parent if mdev else self._host.owned.get(device)
        return canonical(name) if name else None

    def pf(self, device: str) -> str | None:
        known = ((self._host.functions or {}).get(device)
                 or self._books.rows.get(device))
        parent = self._host.parents.get(self.libvirt_name(device))
        return (known.pf if known else None) or (
            parent.card if parent else None)

    def card(self, device: str) -> str | None:
        """The slot of the device, or of its PF."""
        device = self.parent(device) or device
        if address.is_pci(device):
            return (self.pf(device) or device).rpartition('.')[0]
        return device if self.kind(device) == 'parent' else None

    def provider(self, device: str) -> model.Provider | None:
        row = self._books.rows.get(device)
        if row and row.provider:
            return self._pci_providers.get(row.provider)
        return self._books.vgpu_providers.get(
            self.libvirt_name(self.parent(device) or device))

    def _nova(self, device: str) -> str | None:
        row = self._books.rows.get(device)
        if row:
            return f'{row.status} {row.server}' if row.server else row.status
        if self.kind(device) != 'pci':
            offer = self._books.offers.get(self.libvirt_name(device))
            return f'offers {offer.type}' if offer else None
        return UNKNOWN if 'nova' in self._unread else 'no row'

    def _placement(self, device: str) -> str | None:
        kind, row = self.kind(device), self._books.rows.get(device)
        # Only a row leads to a PCI device's provider.
        if 'placement' in self._unread or (
                kind == 'pci' and not row and 'nova' in self._unread):
            return UNKNOWN
        provider = self.provider(device)
        if provider is None:
            return None
        if kind == 'parent':
            return f'{sum(provider.allocations.values())} used'
        if kind == 'mdev':
            if 'libvirt domains' in self._unread:
                return UNKNOWN
            users = {d.uuid for d in self._host.holders.get(device, ())}
        elif row and row.pf:
            # VFs share a provider, whose allocations name no VF.
            users = {row.server or ''}
        else:
            users = set(provider.allocations)
        return ', '.join(sorted(users & provider.allocations.keys())) or 'free'

    def _neutron(self, device: str) -> str | None:
        if self._ports.get(device):
            return ', '.join(self._ports[device])
        if self.kind(device) != 'pci':
            return None
        # Ports are found through their servers.
        row = self._books.rows.get(device)
        server = self._books.servers.get(row.server or '') if row else None
        unasked = server and server.ports is None and any(
            request.for_port for request in server.requests)
        unread = self._unread.keys() & {'nova', 'neutron'}
        return UNKNOWN if unasked or unread else None

    def _libvirt(self, device: str) -> str:
        host, kind = self._host, self.kind(device)
        holders = [
            domain.name if device in domain.live else f'{domain.name} (off)'
            for domain in host.holders.get(device, ())]
        if holders:
            return ', '.join(holders)
        listing = {'pci': 'libvirt PCI devices', 'mdev': 'libvirt mdevs',
                   'parent': 'libvirt mdev parents'}[kind]
        if self._unread.keys() & {listing, 'libvirt domains'}:
            return UNKNOWN
        if kind == 'pci':
            return 'free' if device in (host.functions or {}) else 'missing'
        if kind == 'mdev':
            mdev = host.mdevs.get(device)
            return 'idle' if mdev and mdev.active else 'inactive'
        name = self.libvirt_name(device)
        if name not in host.parents:
            return 'missing'
        offer = self._books.offers.get(name)
        room = host.parents[name].room
        return f'room for {room.get(offer.type, 0)}' if offer else 'present'

    def _kernel(self, device: str) -> str | None:
        if device in self._host.strays:
            return 'open'
        return UNKNOWN if 'kernel' in self._unread else None
