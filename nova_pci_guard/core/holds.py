"""Which PCI devices that nova believes free must not be handed out."""

from __future__ import annotations

import collections
from typing import Iterator
from typing import Mapping

from nova_pci_guard.core import address
from nova_pci_guard.core import findings
from nova_pci_guard.core import model

Code = findings.Code


def find(
    host: model.Host, rows: Mapping[str, model.Row], policy: model.Policy
) -> list[findings.Finding]:
    """One finding for each available row that is not really free."""
    free = {row.address for row in rows.values() if row.available}
    family = _Family(host, rows)
    held = list(_held(host, rows))
    candidates = [
        *held,
        *_unusable(host, free, family),
        *_related(held, family, policy),
        *_tied_to_allocated(host, rows, family),
    ]
    found: dict[str, findings.Finding] = {}
    # The first reason wins, but an ignored one must not hide another.
    for finding in sorted(candidates, key=lambda f: f.code in policy.ignore):
        if finding.device in free:
            found.setdefault(finding.device, finding)
    return list(found.values())


def _hold(
    code: Code, device: str, evidence: str, holder: str = ''
) -> findings.Finding:
    return findings.Finding(code, device, evidence, holder, withhold=True)


def _held(
    host: model.Host, rows: Mapping[str, model.Row]
) -> Iterator[findings.Finding]:
    """Holds that nova does not know of, on its devices or on any other."""
    for device, domains in host.holders.items():
        domain = domains[0]
        if device in host.mdevs:
            parent = address.parse(host.mdevs[device].parent)
            if parent in rows:
                yield _hold(Code.PCI_HELD, str(parent),
                            f'mdev {device} is made from it', domain.name)
        elif address.is_pci(device) and not _has_owner(rows, device):
            view = 'live' if device in domain.live else 'persistent'
            yield _hold(Code.PCI_HELD, device,
                        f"the domain's {view} XML names it", domain.name)
    for device, process in host.strays.items():
        if address.is_pci(device) and not _has_owner(rows, device):
            yield _hold(Code.STRAY_HOLDER, device,
                        'a vfio driver has it enabled', process)


def _has_owner(rows: Mapping[str, model.Row], device: str) -> bool:
    return device in rows and rows[device].server is not None


def _unusable(
    host: model.Host, free: set[str], family: _Family
) -> Iterator[findings.Finding]:
    for device, reason in host.quarantine.items():
        yield findings.Finding(Code.QUARANTINED, device, reason,
                               target=device, withhold=True)
    for device, reason in host.quarantine.items():
        for relative, relation in family.pf_or_vfs(device):
            yield findings.Finding(
                Code.QUARANTINED, relative, f'it is {relation} {device}: '
                f'{reason}', target=device, withhold=True)
    if host.functions is not None:
        for device in sorted(free - host.functions.keys()):
            yield _hold(Code.PCI_MISSING, device, 'libvirt does not list it')
    for device in sorted(host.typeless_vfs):
        yield _hold(Code.VF_NO_VGPU_TYPE, device, 'current_vgpu_type is 0')


def _related(
    held: list[findings.Finding], family: _Family, policy: model.Policy
) -> Iterator[findings.Finding]:
    for hold in held:
        if hold.code not in policy.ignore:
            for device, relation in family.relatives(hold.device):
                yield _hold(Code.PCI_RELATED, device,
                            f'it is {relation} {hold.device}', hold.holder)


def _tied_to_allocated(
    host: model.Host, rows: Mapping[str, model.Row], family: _Family
) -> Iterator[findings.Finding]:
    # Rows, not domains: a claim counts before its domain is defined.
    for row in rows.values():
        if row.server is None:
            continue
        # Nova sees to these itself, unless their rows came after the claim.
        for device, relation in family.pf_or_vfs(row.address):
            yield _hold(Code.PCI_RELATED, device,
                        f'it is {relation} {row.address}', row.server)
        domain = host.domains.get(row.server)
        if domain and row.address in domain.indirect:
            continue
        for device in family.take_group(row.address):
            yield _hold(Code.PCI_SHARED_GROUP, device,
                        f'it is in the IOMMU group of {row.address}',
                        row.server)


class _Family:
    """Who is related to whom. Each group is handed out once, to keep the
    cost linear on hosts where all VFs share one."""

    def __init__(
        self, host: model.Host, rows: Mapping[str, model.Row]
    ) -> None:
        self._functions = host.functions or {}
        self._rows = rows
        self._groups = collections.defaultdict(list)
        self._vfs = collections.defaultdict(list)
        for row in rows.values():
            if not row.available:
                continue
            if row.pf:
                self._vfs[row.pf].append(row.address)
            group = self._group_of(row.address)
            if group is not None:
                self._groups[group].append(row.address)

    def _group_of(self, device: str) -> int | None:
        function = self._functions.get(device)
        return function.iommu_group if function else None

    def take_group(self, device: str) -> list[str]:
        group = self._group_of(device)
        return [] if group is None else self._groups.pop(group, [])

    def pf_or_vfs(self, device: str) -> Iterator[tuple[str, str]]:
        known = self._functions.get(device) or self._rows.get(device)
        if known and known.pf:
            yield known.pf, 'the PF of'
        for vf in self._vfs.get(device, ()):
            yield vf, 'a VF of'

    def relatives(self, device: str) -> Iterator[tuple[str, str]]:
        yield from self.pf_or_vfs(device)
        for sibling in self.take_group(device):
            if sibling != device:
                yield sibling, 'in the IOMMU group of'
