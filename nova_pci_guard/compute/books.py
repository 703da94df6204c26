"""Read nova's books into the core's terms. Nothing here writes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from typing import Any
from typing import Iterable
from typing import Iterator
from typing import Mapping

from nova import exception
from nova import objects

from nova_pci_guard import compat
from nova_pci_guard.compute import placement as placement_api
from nova_pci_guard.compute import ports
from nova_pci_guard.core import flavor
from nova_pci_guard.core import model

# vm_states in which a server's accounts are meant to be incomplete.
_TRANSITIONAL = ('building', 'resized')


def _optional(nova_object: Any, field: str) -> Any:
    """An object that has not been saved yet leaves such fields unset."""
    return getattr(nova_object, field) if field in nova_object else None


def row(device: Any) -> model.Row:
    owned = device.status in ('claimed', 'allocated')
    return model.Row(
        device.address, device.status, _optional(device, 'parent_addr'),
        device.instance_uuid if owned else None,
        _optional(device, 'request_id') if owned else None,
        device.vendor_id, device.product_id,
        device.extra_info.get('rp_uuid'))


def rows(devices: Iterable[Any]) -> dict[str, model.Row]:
    return {device.address: row(device) for device in devices
            if device.status not in ('removed', 'deleted')}


def requests(instance: Any) -> tuple[model.Request, ...]:
    found = instance.pci_requests.requests if instance.pci_requests else ()
    return tuple(map(_request, found))


def requests_after_failed_move(instance: Any) -> list[Any]:
    """When a resized guest fails to start, nova puts the old flavor back but
    keeps the new one's requests. The flavor is what the user sees."""
    def by_alias(found: Any) -> dict[str, int]:
        counts: collections.Counter[str] = collections.Counter()
        for request in found:
            if _optional(request, 'alias_name'):
                counts[request.alias_name] += request.count
        return dict(counts)

    current, before = (
        list(found.requests) if found else []
        for found in (instance.pci_requests,
                      instance.migration_context.old_pci_requests))
    asked = flavor.aliases(instance.flavor.extra_specs)
    if by_alias(current) == asked or by_alias(before) != asked:
        return current
    return [*(r for r in before if _optional(r, 'alias_name')),
            *(r for r in current if not _optional(r, 'alias_name'))]


def _request(request: Any) -> model.Request:
    for_port = _optional(request, 'alias_name') is None
    return model.Request(
        _optional(request, 'request_id'), request.count, for_port,
        _optional(request, 'requester_id') if for_port else None,
        tuple((spec.get('vendor_id', '').lower() or None,
               spec.get('product_id', '').lower() or None)
              for spec in request.spec or ()))


def offer(driver: Any, parent: str) -> model.Offer | None:
    """What nova's configuration says of an mdev parent."""
    if not compat.is_usable_parent(driver, parent):
        return None
    mdev_type = driver._get_vgpu_type_per_pgpu(parent)
    if not mdev_type:
        return None
    return model.Offer(
        mdev_type, driver._get_resource_class_for_device(parent))


class BooksReader:
    """A source that cannot be read is named in the books' errors."""

    def __init__(
        self, driver: Any, placement: placement_api.Placement, host: str,
        node: str, port_reader: ports.PortReader | None = None,
    ) -> None:
        self._driver = driver
        self._placement = placement
        self._host, self._node = host, node
        self._ports = port_reader or ports.PortReader()
        # Still read after their last row is freed, to clear up the rest.
        self._with_requests: set[str] = set()
        # (server, port) of each port claim, which the server's own requests
        # show only once the attach has finished.
        self.port_claims: set[tuple[str, str]] = set()

    def read(
        self, context: Any, host: model.Host, devices: Iterable[Any],
        device_filter: Any,
    ) -> model.Books:
        errors: dict[str, str] = {}
        books = model.Books(rows(devices), errors=errors)
        books = dataclasses.replace(
            books, unlisted=_unlisted(host, books, device_filter),
            offers=self._offers(host, ()))
        migrations = []
        with _reading('nova', errors):
            if books.rows or books.offers:
                migrations = self._migrations(context)
        with _reading('placement', errors):
            books = self._with_providers(host, books, migrations)
        with _reading('nova', errors):
            if 'nova' not in errors:
                books = dataclasses.replace(books, servers=self._servers(
                    context, host, books, migrations, errors))
        return books

    def _offers(
        self, host: model.Host, with_provider: Iterable[str]
    ) -> dict[str, model.Offer]:
        known = set(with_provider)
        offers = {name: offer(self._driver, name)
                  for name in known.union(host.parents)}
        return {
            name: found for name, found in offers.items()
            if found and (name in known
                          or found.type in host.parents[name].room)}

    def _migrations(self, context: Any) -> list[Any]:
        return list(objects.MigrationList.get_in_progress_and_error(
            context, self._host, self._node))

    def _with_providers(
        self, host: model.Host, books: model.Books, migrations: list[Any]
    ) -> model.Books:
        server_of = {m.uuid: m.instance_uuid for m in migrations}

        def provider(uuid: str) -> model.Provider:
            allocations: collections.Counter[str] = collections.Counter()
            for consumer, amount in self._placement.usage(uuid).items():
                allocations[server_of.get(consumer, consumer)] += amount
            return model.Provider(uuid, dict(allocations))

        pci = {r.provider for r in books.rows.values() if r.provider}
        if not (pci or self._driver.supported_vgpu_types):
            return books
        tree = self._placement.tree()
        by_name = {name: uuid for uuid, name in tree.items()}
        offers = self._offers(host, by_name)
        return dataclasses.replace(
            books, offers=offers,
            vgpu_providers={name: provider(by_name[name])
                            for name in offers if name in by_name},
            # Placement's own view: a migration's share is not its server's.
            pci_providers=tuple(
                model.Provider(uuid, self._placement.usage(uuid))
                for uuid in sorted(pci & tree.keys())))

    def _servers(
        self, context: Any, host: model.Host, books: model.Books,
        migrations: list[Any], errors: dict[str, str],
    ) -> dict[str, model.Server]:
        uuids = {
            *(r.server for r in books.rows.values() if r.server),
            *(d.uuid for d in host.domains.values() if d.devices),
            *(server for provider in books.vgpu_providers.values()
              for server in provider.allocations),
            *host.incoming.values(),
            *self._with_requests,
        }
        self._ports.keep_only(uuids)
        self.port_claims = {claim for claim in self.port_claims
                            if ports.is_being_changed(*claim)}
        if not uuids:
            return {}
        in_motion = {
            *(m.instance_uuid for m in migrations if m.status != 'error'),
            *(server for server, _ in self.port_claims)}
        address_of = {(r.server, r.request_id): r.address
                      for r in books.rows.values()}
        instances = objects.InstanceList.get_by_filters(
            context,
            {'uuid': sorted(uuids), 'deleted': False, 'soft_deleted': True},
            expected_attrs=['flavor', 'info_cache', 'migration_context',
                            'pci_requests'])
        servers = {}
        for instance in instances:
            server = self._server(instance, instance.uuid in in_motion, books)
            if server.lives_here and not server.busy:
                with _reading('neutron', errors):
                    server = self._with_ports(
                        context, instance, server, address_of)
            servers[server.uuid] = server
        self._with_requests = {
            uuid for uuid, server in servers.items()
            if server.lives_here
            and (server.requests or server.vgpus or server.move_context)}
        return servers

    def _server(
        self, instance: Any, in_motion: bool, books: model.Books
    ) -> model.Server:
        moved = instance.migration_context is not None
        wanted = (tuple(map(_request, requests_after_failed_move(instance)))
                  if moved else requests(instance))
        asked = flavor.resources(instance.flavor.extra_specs)
        classes = {offer.resource_class for offer in books.offers.values()}
        busy = (
            in_motion or instance.task_state is not None
            or instance.vm_state in _TRANSITIONAL
            or any(ports.is_being_changed(instance.uuid, request.port)
                   for request in wanted if request.port))
        return model.Server(
            instance.uuid, instance.host, instance.host == self._host, busy,
            wanted, None, move_context=moved,
            vgpus=sum(asked.get(name, 0) for name in classes))

    def _with_ports(
        self, context: Any, instance: Any, server: model.Server,
        address_of: Mapping[tuple[str | None, str | None], str],
    ) -> model.Server:
        expected = {
            request.port: address_of.get((server.uuid, request.id))
            for request in server.requests if request.port}
        return dataclasses.replace(
            server, ports=self._ports.read(context, instance, expected))


@contextlib.contextmanager
def _reading(source: str, errors: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as exc:
        errors[source] = f'{type(exc).__name__}: {exc}'.splitlines()[0]


def _unlisted(
    host: model.Host, books: model.Books, device_filter: Any
) -> frozenset[str]:
    found = set()
    for function in (host.functions or {}).values():
        if function.address in books.rows:
            continue
        # Nova skips a device that its spec cannot be applied to.
        with contextlib.suppress(exception.NovaException):
            if device_filter.device_assignable({
                'address': function.address,
                'parent_addr': function.pf,
                'vendor_id': function.vendor_id,
                'product_id': function.product_id,
            }):
                found.add(function.address)
    return frozenset(found)
