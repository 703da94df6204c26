"""What a flavor's extra specs ask for."""

from __future__ import annotations

from typing import Mapping

PCI_ALIAS = 'pci_passthrough:alias'


def resources(extra_specs: Mapping[str, str]) -> dict[str, int]:
    """Resource class -> amount, over the plain and the numbered groups."""
    found: dict[str, int] = {}
    for key, value in extra_specs.items():
        group, _, resource_class = key.partition(':')
        if group.startswith('resources') and value.strip().isdecimal():
            found[resource_class] = found.get(resource_class, 0) + int(value)
    return {name: amount for name, amount in found.items() if amount}


def aliases(extra_specs: Mapping[str, str]) -> dict[str, int]:
    """PCI alias -> count."""
    found: dict[str, int] = {}
    for part in extra_specs.get(PCI_ALIAS, '').split(','):
        name, _, count = part.partition(':')
        if count.strip().isdecimal():
            found[name.strip()] = found.get(name.strip(), 0) + int(count)
    return found
