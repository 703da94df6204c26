"""Undo the PCI side of a claim.

Nova aborts a claim on a clone of the instance. The caller's own object then
carries the devices on to the next host, or nova frees the wrong ones.
"""

from __future__ import annotations

import copy
from typing import Any

from oslo_log import log as logging

LOG = logging.getLogger(__name__)


class BeforeClaim:
    """A server's PCI state before a claim. Use it under the tracker's lock."""

    def __init__(self, pci_tracker: Any, instance: Any) -> None:
        self._pci_tracker = pci_tracker
        self._instance = instance
        self._carried = copy.deepcopy(instance.pci_devices)
        self._had = self._owned().keys()
        self._added: set[str] = set()

    def _owned(self) -> dict[str, Any]:
        return {device.address: device for device in self._pci_tracker.pci_devs
                if device.status in ('claimed', 'allocated')
                and device.instance_uuid == self._instance.uuid}

    def claim_made(self) -> None:
        self._added = self._owned().keys() - self._had

    def restore(self) -> bool:
        """Say whether nova had left anything to free."""
        left = [device for address, device in self._owned().items()
                if address in self._added]
        for device in left:
            self._pci_tracker.free_device(device, self._instance)
            LOG.info('Freed %s, held by %s: its claim was aborted.',
                     device.address, self._instance.uuid)
        self._instance.pci_devices = self._carried
        self._instance.obj_reset_changes(['pci_devices'])
        return bool(left)
