"""The spellings of a PCI address. Inside the guard it is 0000:3b:00.0."""

from __future__ import annotations

import re

_SPELLINGS = re.compile(
    r'(?:pci_)?(?:([0-9a-f]{1,8})[:_])?'
    r'([0-9a-f]{1,2})[:_]([0-9a-f]{1,2})[._]([0-7])'
)


def join(domain: int, bus: int, slot: int, function: int) -> str:
    return f'{domain:04x}:{bus:02x}:{slot:02x}.{function:x}'


def parse(text: str) -> str | None:
    """The address that lspci, libvirt or nvidia-smi means, if it is one."""
    match = _SPELLINGS.fullmatch(text.strip().lower())
    if not match:
        return None
    return join(*(int(part or '0', 16) for part in match.groups()))


def nodedev_name(address: str) -> str:
    return 'pci_' + re.sub('[:.]', '_', address)


def is_pci(device: str) -> bool:
    """Tell a PCI address from an mdev's UUID or a parent's name."""
    return ':' in device
