"""Every difference between nova releases, and the private seams we use.

Features are detected, never version numbers: distributions backport. The
scheduler imports this module, so the classes to check are passed in.
"""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any
from typing import Mapping
from typing import Sequence

from nova import exception
from nova.pci import stats as pci_stats

# Name -> the parameters that we pass or read by position, in order.
Seams = Mapping[str, Sequence[str]]
ANY = '_'

TRACKER_SEAMS: Seams = {
    'instance_claim': ('context', 'instance', 'nodename'),
    '_move_claim': ('context', 'instance', 'new_flavor', 'nodename',
                    'migration', 'allocations'),
    'claim_pci_devices': ('context', 'pci_requests'),
    'delete_allocation_for_evacuated_instance': (
        'context', 'instance', 'node'),
    'update_available_resource': ('context',),
    '_update_available_resource': ('context', 'resources'),
    '_update': ('context', 'compute_node'),
}
DRIVER_SEAMS: Seams = {
    'init_host': ('host',),
    'spawn': ('context', 'instance'),
    'finish_migration': ('context', 'migration', 'instance'),
    'finish_revert_migration': ('context', 'instance'),
    '_hard_reboot': ('context', 'instance'),
    'rescue': ('context', 'instance'),
    'unrescue': ('context', 'instance'),
    'suspend': ('context', 'instance'),
    'resume': ('context', 'instance'),
    '_resume_guest_after_snapshot': ('context', ANY, ANY, 'instance'),
    'detach_interface': ('context', 'instance', 'vif'),
    '_attach_direct_passthrough_ports': (
        'context', 'instance', 'guest', 'network_info'),
    '_get_guest_xml': ('context', 'instance', 'network_info'),
    '_allocate_mdevs': ('allocations',),
    '_create_new_mediated_device': ('parent', 'uuid'),
    '_get_existing_mdevs_not_assigned': ('parent',),
    '_get_gpu_inventories': (),
    '_get_mdev_capabilities_for_dev': ('devname', 'types'),
    '_get_pci_passthrough_devices': (),
    '_get_resource_class_for_device': ('device_address',),
    '_get_supported_mdev_resource_classes': (),
    '_get_vgpu_type_per_pgpu': ('device_address',),
    '_vgpu_allocations': ('allocations',),
}
HOST_SEAMS: Seams = {'_wrap_libvirt_proxy': ('obj',)}
NETWORK_SEAMS: Seams = {'_get_pci_device_profile': ('pci_dev',)}
# init_host brings mdevs back through one of these: the first from 2024.2.
MDEV_RECOVERY = (
    '_start_inactive_mediated_devices', '_recreate_assigned_mediated_devices')


class UnsupportedNova(Exception):
    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(
            f'nova-pci-guard does not support this nova: '
            f'{"; ".join(problems)}. Upgrade nova-pci-guard, or set '
            f'compute_driver = libvirt.LibvirtDriver.')


def broken_seams(cls: type, seams: Seams) -> list[str]:
    problems = []
    for name, expected in seams.items():
        method = getattr(cls, name, None)
        if method is None:
            problems.append(f'{cls.__name__}.{name} is missing')
            continue
        parameters = inspect.signature(method).parameters
        names = [each for each in parameters if each != 'self']
        # A wrapper that takes anything tells us nothing.
        opaque = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        matches = len(names) >= len(expected) and all(
            want in (ANY, have) for want, have in zip(expected, names))
        if not (opaque or matches):
            problems.append(
                f'{cls.__name__}.{name} takes ({", ".join(names)}), not '
                f'({", ".join(expected)}, ...)')
    return problems


def check_seams(
    driver: type, tracker: type, host: type, network_api: type
) -> None:
    problems = [
        *broken_seams(driver, DRIVER_SEAMS),
        *broken_seams(tracker, TRACKER_SEAMS),
        *broken_seams(host, HOST_SEAMS),
        *broken_seams(network_api, NETWORK_SEAMS),
    ]
    if not any(hasattr(driver, name) for name in MDEV_RECOVERY):
        problems.append(f'{driver.__name__}.{MDEV_RECOVERY[0]} is missing')
    if problems:
        raise UnsupportedNova(problems)


@functools.lru_cache(maxsize=None)
def has_allocation_candidates() -> bool:
    """From 2023.1, filters see candidates and PCI can be in placement."""
    signature = inspect.signature(pci_stats.PciDeviceStats.support_requests)
    return 'provider_mapping' in signature.parameters


def pools_support(stats: Any, requests: Any, mapping: Any) -> bool:
    """Ask nova's matching, without its deep copy of the NUMA topology."""
    if not has_allocation_candidates():
        return bool(stats.support_requests(requests))
    trial = copy.copy(stats)
    trial.pools = [dict(pool) for pool in stats.pools]
    try:
        trial.apply_requests(requests, mapping)
    except exception.PciDeviceRequestFailed:
        return False
    return True


def relabel_pools(stats: Any) -> None:
    """A pool that is made anew has lost its placement provider."""
    if hasattr(stats, 'populate_pools_metadata_from_assigned_devices'):
        stats.populate_pools_metadata_from_assigned_devices()


def forget_pci_devices(driver: Any) -> None:
    """Newer drivers list PCI devices once in the life of the process."""
    getattr(driver._get_pci_passthrough_devices, 'cache_clear', lambda: 0)()


def mdevs_claimed_for(driver: Any, server: str) -> list[str]:
    """Live migration of mdevs came in 2024.1."""
    return list(getattr(driver, 'instance_claimed_mdevs', {}).get(server, ()))


def forget_claimed_mdevs(driver: Any, server: str) -> None:
    getattr(driver, 'instance_claimed_mdevs', {}).pop(server, None)


def has_max_instances(driver: Any, parent: str) -> bool:
    """The option came in 2024.1."""
    limits = getattr(driver, 'mdev_type_max_mapping', {})
    return bool(limits.get(driver._get_vgpu_type_per_pgpu(parent)))


def is_usable_parent(driver: Any, name: str) -> bool:
    """Nova crashes on an mdev parent that is not PCI, unless it is a release
    that knows such parents and is configured for this one."""
    return name.startswith('pci_') or name in getattr(
        driver, 'virtual_mdevs', ())


def device_specs(conf: Any) -> list[str]:
    """The option was renamed in Zed."""
    name = 'device_spec' if 'device_spec' in conf.pci else (
        'passthrough_whitelist')
    return list(conf.pci[name])
