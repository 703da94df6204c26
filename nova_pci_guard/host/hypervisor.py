"""Every libvirt call that the guard makes.

Nova's own helpers return an empty list on error, which would read as
"nothing is in use". Each method here makes all the calls for one job, so that
under eventlet it crosses to a native thread once; none may log or take a lock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from typing import Any
from typing import Iterator

from nova_pci_guard.host import xml

# Libvirt's flags are ABI. Naming them here lets this module work on
# whichever connection it is given.
_ACTIVE_DOMAINS, _INACTIVE_DOMAINS = 1, 2
_XML_INACTIVE = 2
_AFFECT_CONFIG = 2
_CAP_PCI, _CAP_NET, _CAP_MDEV, _CAP_VDPA = 1 << 1, 1 << 4, 1 << 14, 1 << 17
_INACTIVE_DEVICES = 1 << 30


@dataclasses.dataclass
class DomainXML:
    uuid: str
    name: str
    running: bool = False
    live: str | None = None
    defined: str | None = None
    error: str | None = None


def _is(exc: Exception, code: str) -> bool:
    """Whether it is this libvirt error, by the binding that raised it."""
    return hasattr(exc, 'get_error_code') and bool(
        exc.get_error_code() == getattr(inspect.getmodule(exc), code))


def _describe(domain: Any, running: bool) -> DomainXML | None:
    found = DomainXML(domain.UUIDString(), domain.name(), running)
    try:
        if running:
            found.live = domain.XMLDesc(0)
        found.defined = domain.XMLDesc(_XML_INACTIVE)
    except Exception as exc:
        if _is(exc, 'VIR_ERR_NO_DOMAIN'):
            return None
        found.error = str(exc)
    return found


def _lookup(connection: Any, names: list[str]) -> Iterator[Any]:
    for name in names:
        try:
            yield connection.nodeDeviceLookupByName(name)
        except Exception as exc:
            if not _is(exc, 'VIR_ERR_NO_NODE_DEVICE'):
                raise


def _device_xml(devices: Any) -> list[str]:
    found = []
    for device in devices:
        try:
            found.append(device.XMLDesc(0))
        except Exception as exc:
            if not _is(exc, 'VIR_ERR_NO_NODE_DEVICE'):
                raise
    return found


class Hypervisor:

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def domains(self) -> list[DomainXML]:
        # Listed one state at a time, a domain could slip between the two.
        listing = self._connection.listAllDomains
        every = listing(_ACTIVE_DOMAINS | _INACTIVE_DOMAINS)
        running = {domain.UUIDString() for domain in listing(_ACTIVE_DOMAINS)}
        described = (_describe(d, d.UUIDString() in running) for d in every)
        return [found for found in described if found]

    def domain(self, uuid: str) -> DomainXML | None:
        try:
            domain = self._connection.lookupByUUIDString(uuid)
            return _describe(domain, bool(domain.isActive()))
        except Exception as exc:
            if _is(exc, 'VIR_ERR_NO_DOMAIN'):
                return None
            raise

    def functions_and_links(self) -> list[str]:
        return _device_xml(
            self._connection.listAllDevices(_CAP_PCI | _CAP_NET | _CAP_VDPA))

    def parents(self) -> list[str]:
        names = self._connection.listDevices('mdev_types', 0)
        return _device_xml(_lookup(self._connection, names))

    def mdevs(self) -> tuple[list[str], set[str]]:
        """The XML of every mdev, and the names of the inactive ones."""
        names = self._connection.listDevices('mdev', 0)
        found = _device_xml(_lookup(self._connection, names))
        return found, self._inactive_mdevs() if found else set()

    def _inactive_mdevs(self) -> set[str]:
        try:
            return {device.name() for device in self._connection
                    .listAllDevices(_CAP_MDEV | _INACTIVE_DEVICES)}
        except Exception as exc:
            # Before 7.3 libvirt has neither the flag nor inactive devices.
            if _is(exc, 'VIR_ERR_INVALID_ARG'):
                return set()
            raise

    def start_mdev(self, name: str) -> None:
        self._connection.nodeDeviceLookupByName(name).create(0)

    def remove_mdev(self, name: str, active: bool) -> None:
        """Destroy first: libvirt refuses that while the mdev is open, but
        would undefine it regardless."""
        device = self._connection.nodeDeviceLookupByName(name)
        if not active:
            device.undefine(0)
            return
        device.destroy()
        # A transient mdev has no definition, and libvirt cannot yet tell
        # which kind this was. One that is left shows on the next audit.
        with contextlib.suppress(Exception):
            device.undefine(0)

    def defined_devices(self, uuid: str) -> dict[str, str]:
        domain = self._connection.lookupByUUIDString(uuid)
        return xml.device_elements(domain.XMLDesc(_XML_INACTIVE))

    def live_devices(self, uuid: str) -> dict[str, str]:
        domain = self._connection.lookupByUUIDString(uuid)
        return xml.device_elements(domain.XMLDesc(0))

    def define_device(self, uuid: str, element: str) -> None:
        """Add to the persistent XML, which leaves a running guest alone."""
        domain = self._connection.lookupByUUIDString(uuid)
        domain.attachDeviceFlags(element, _AFFECT_CONFIG)

    def undefine_device(self, uuid: str, element: str) -> None:
        domain = self._connection.lookupByUUIDString(uuid)
        domain.detachDeviceFlags(element, _AFFECT_CONFIG)
