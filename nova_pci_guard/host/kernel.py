"""Evidence from sysfs and procfs, as far as an unprivileged user sees them.

It only adds to what libvirt says, since containers may hide either. So what
cannot be read, for whatever reason, is no evidence rather than an error.
Nothing here opens /dev/vfio: a probe could make a real guest's start fail.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Collection
from typing import Iterable

from oslo_log import log as logging

from nova_pci_guard.core import address

LOG = logging.getLogger(__name__)

ROOT = '/'
UNSEEN_PROCESS = 'a process outside libvirt'


class Kernel:

    def __init__(self, root: str | None = None) -> None:
        self._root = root or ROOT
        self._reported_hidden: set[str] = set()

    def _path(self, *parts: str) -> str:
        return os.path.join(self._root, *parts)

    def _read(self, *parts: str) -> str:
        try:
            with open(self._path(*parts), errors='replace') as stream:
                return stream.read().strip()
        except Exception:
            return ''

    def _list(self, *parts: str) -> list[str]:
        try:
            return os.listdir(self._path(*parts))
        except Exception:
            return []

    def _list_or_say_hidden(self, directory: str, loss: str) -> list[str]:
        found = self._list(directory)
        if not found and directory not in self._reported_hidden:
            self._reported_hidden.add(directory)
            LOG.warning('/%s is hidden, so the guard cannot %s.',
                        directory, loss)
        return found

    def _bound_to(self, driver_pattern: str) -> list[str]:
        drivers = self._list_or_say_hidden(
            'sys/bus/pci/drivers', 'see holders outside libvirt')
        return [
            entry for driver in drivers if re.search(driver_pattern, driver)
            for entry in self._list('sys/bus/pci/drivers', driver)
            if address.is_pci(entry)
        ]

    def shows_pci_drivers(self) -> bool:
        return bool(self._list('sys/bus/pci/drivers'))

    def open_functions(self, explained: Collection[str]) -> list[str]:
        """vfio enables a function while, and only while, it is open."""
        return [
            device for device in self._bound_to('vfio')
            if device not in explained
            and self._read('sys/bus/pci/devices', device, 'enable')
            not in ('', '0')
        ]

    def typeless_vfs(self) -> frozenset[str]:
        return frozenset(
            device for device in self._bound_to('^nvidia$')
            if self._read('sys/bus/pci/devices', device,
                          'nvidia/current_vgpu_type') == '0')

    def card_limit(self, function: str, mdev_type: str) -> int | None:
        description = self._read(
            'sys/bus/pci/devices', function, 'mdev_supported_types',
            mdev_type, 'description')
        match = re.search(r'\bmax_instance=(\d+)', description)
        return int(match.group(1)) if match else None

    def processes_holding(self, devices: Iterable[str]) -> dict[str, str]:
        """Device -> process, for those whose holder is visible to us."""
        nodes: dict[str, list[str]] = {}
        for device in devices:
            for node in self._device_nodes(device):
                nodes.setdefault(node, []).append(device)
        if not nodes:
            return {}
        found: dict[str, str] = {}
        for pid in self._list_or_say_hidden('proc', 'name stray holders'):
            if pid.isdigit():
                for node in self._open_files(pid) & nodes.keys():
                    process = f'{self._read("proc", pid, "comm")} (pid {pid})'
                    found.update(dict.fromkeys(nodes[node], process))
        return found

    def _device_nodes(self, device: str) -> list[str]:
        bus = 'pci' if address.is_pci(device) else 'mdev'
        directory = f'sys/bus/{bus}/devices/{device}'
        # iommufd users open the device itself, and bypass the group.
        nodes = [f'/dev/vfio/devices/{name}'
                 for name in self._list(directory, 'vfio-dev')]
        with contextlib.suppress(OSError):
            group = os.readlink(self._path(directory, 'iommu_group'))
            nodes.append(f'/dev/vfio/{os.path.basename(group)}')
        return nodes

    def _open_files(self, pid: str) -> set[str]:
        # By link text: libvirt gives each QEMU a /dev of its own.
        found = set()
        for fd in self._list('proc', pid, 'fd'):
            with contextlib.suppress(OSError):
                found.add(os.readlink(self._path('proc', pid, 'fd', fd)))
        return found
