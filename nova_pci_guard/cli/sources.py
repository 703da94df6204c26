"""Read a compute's accounts from outside nova-compute. Nothing here writes.

Import this only after bootstrap.load_config().
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any
from typing import Mapping

from nova import context as nova_context
from nova import exception
from nova import objects
import nova.conf
from nova.pci import whitelist
from nova.scheduler.client import report as placement_client
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import host as libvirt_host
from oslo_utils import timeutils

import nova_pci_guard
from nova_pci_guard import compat
from nova_pci_guard import conf
from nova_pci_guard.cli import deadline
from nova_pci_guard.cli import outcome
from nova_pci_guard.cli import snapshot
from nova_pci_guard.compute import books as books_api
from nova_pci_guard.compute import placement as placement_api
from nova_pci_guard.compute import ports
from nova_pci_guard.core import model
from nova_pci_guard.core import report
from nova_pci_guard.host import hypervisor
from nova_pci_guard.host import kernel
from nova_pci_guard.host import scanner
from nova_pci_guard.host import state

CONF = nova.conf.CONF


class _ConfiguredDriver(libvirt_driver.LibvirtDriver):
    """Never started: it only says what nova makes of its configuration."""

    def _discover_vpmems(self, *args: Any, **kwargs: Any) -> Any:
        # Nova's would start a privsep daemon.
        return {}, {}


class _ReadOnlyLibvirt(hypervisor.Hypervisor):
    """Nova's Host would start event threads, and needs eventlet's hub."""

    def __init__(self, uri: str) -> None:
        libvirt = libvirt_host.libvirt
        # Libvirt would print each error, as well as raise it.
        libvirt.registerErrorHandler(lambda *args: None, None)
        # As with nova, SASL credentials come from libvirt's auth.conf.
        auth = [[libvirt.VIR_CRED_AUTHNAME, libvirt.VIR_CRED_PASSPHRASE],
                lambda *args: -1, None]
        super().__init__(libvirt.openAuth(uri, auth, libvirt.VIR_CONNECT_RO))

    def hostname(self) -> str:
        return str(self._connection.getHostname())


class Compute:
    """The host that the loaded configuration describes."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._context = nova_context.get_admin_context()
        self._libvirt: Any = deadline.Bounded(
            'libvirt', seconds, lambda: _ReadOnlyLibvirt(self._driver._uri()))

    @functools.cached_property
    def _driver(self) -> Any:
        try:
            return _ConfiguredDriver(None, read_only=True)
        except ImportError as exc:
            raise outcome.CommandError(
                f"{exc}; run this on a compute, with nova-compute's Python"
            ) from exc

    def record(self) -> Any:
        """The compute node, as nova-compute last saved it."""
        try:
            nodes = objects.ComputeNodeList.get_all_by_host(
                self._context, CONF.host)
        except exception.ComputeHostNotFound:
            nodes = []
        if len(nodes) != 1:
            raise outcome.CommandError(
                f'nova has {len(nodes)} compute nodes for host {CONF.host}, '
                f"not 1; check [DEFAULT] host against nova-compute's")
        return nodes[0]

    @functools.cached_property
    def node(self) -> str:
        """Nova names the node as libvirt does, so either can tell."""
        try:
            return str(self._libvirt.hostname())
        except Exception as libvirt_error:
            try:
                return str(self.record().hypervisor_hostname)
            except Exception as nova_error:
                raise outcome.CommandError(
                    f'neither libvirt ({outcome.cause(libvirt_error)}) nor '
                    f'nova ({outcome.cause(nova_error)}) can be read'
                ) from nova_error

    @property
    def state_file(self) -> state.StateFile:
        return state.StateFile(CONF.state_path, self.node)

    def take_snapshot(self) -> snapshot.Snapshot:
        policy = conf.policy(CONF)
        host = self._scan()
        errors: dict[str, str] = {}
        devices, mode, reported_at = [], snapshot.MODE_UNKNOWN, None
        try:
            record = self.record()
            mode, reported_at = _guard_state(record.stats)
            devices = list(objects.PciDeviceList.get_by_compute_node(
                self._context, record.id))
        except Exception as exc:
            errors['nova'] = outcome.cause(exc)
        return snapshot.Snapshot(
            taken_by=nova_pci_guard.__version__,
            taken_at=int(timeutils.utcnow_ts()), node=self.node, mode=mode,
            reported_at=reported_at, policy=policy, host=host,
            books=self._read_books(host, devices, errors))

    def _scan(self) -> model.Host:
        host = scanner.Scanner(
            lambda: self._libvirt, self.state_file).everything()
        errors = dict(host.errors)
        if not kernel.Kernel().shows_pci_drivers():
            errors['kernel'] = '/sys/bus/pci/drivers is hidden'
        return dataclasses.replace(host, errors=_shareable(errors))

    def _read_books(
        self, host: model.Host, devices: list[Any], errors: dict[str, str]
    ) -> model.Books:
        placement = placement_api.Placement(
            deadline.Bounded('placement', self._seconds,
                             placement_client.SchedulerReportClient),
            self.node)
        if devices and getattr(CONF.pci, 'report_in_placement', False):
            try:
                _label_with_providers(devices, placement.tree())
            except Exception as exc:
                errors['placement'] = outcome.cause(exc)
        port_reader: Any = deadline.Bounded(
            'neutron', self._seconds, ports.PortReader)
        books = books_api.BooksReader(
            self._driver, placement, CONF.host, self.node, port_reader,
        ).read(self._context, host, devices,
               whitelist.Whitelist(compat.device_specs(CONF)))
        return dataclasses.replace(
            books, errors=_shareable({**books.errors, **errors}))


def _guard_state(stats: Mapping[str, str] | None) -> tuple[str, int | None]:
    """Going by what runs, since the files may have changed after its start."""
    if report.KEY not in (stats or {}):
        return snapshot.MODE_OFF, None
    try:
        found = report.decode((stats or {})[report.KEY])
    except report.UnreadableReport:
        return snapshot.MODE_UNKNOWN, None
    return found.mode, found.at


def _label_with_providers(devices: list[Any], tree: Mapping[str, str]) -> None:
    """The tracker knows each row's provider, but need not have saved it."""
    by_address = {name.lower(): uuid for uuid, name in tree.items()}
    for device in devices:
        provider = by_address.get(device.parent_addr or device.address)
        if provider:
            device.extra_info['rp_uuid'] = provider


def _shareable(errors: Mapping[str, str]) -> dict[str, str]:
    return {source: outcome.without_credentials(cause)
            for source, cause in errors.items()}
