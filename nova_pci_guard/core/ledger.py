"""Where nova's rows, ports and PCI allocations disagree with its servers."""

from __future__ import annotations

import collections
from typing import Iterator

from nova_pci_guard.core import entitlement
from nova_pci_guard.core import findings
from nova_pci_guard.core import model

Code = findings.Code
Finding = findings.Finding


def find(host: model.Host, books: model.Books) -> Iterator[Finding]:
    for device in sorted(books.unlisted):
        yield Finding(Code.PCI_APPEARED, device,
                      'it matches the device spec', repairable=True)

    owned = collections.defaultdict(list)
    for row in books.rows.values():
        if row.server:
            owned[row.server].append(row)

    # A busy server's accounts are meant to disagree, and one that nova does
    # not know is left to nova's own clean-up.
    for server in books.servers.values():
        if server.busy:
            continue
        rows = owned[server.uuid]
        if server.lives_here:
            yield from _trouble(host, server, rows)
            yield from _resident(host, books, server, rows)
            if server.move_context:
                yield Finding(Code.STALE_MOVE_CONTEXT, server.uuid,
                              'no move is in progress', server=server.uuid,
                              repairable=True)
        else:
            yield from _departed(host, server, rows)


def _trouble(
    host: model.Host, server: model.Server, rows: list[model.Row]
) -> Iterator[Finding]:
    """What no repair can mend."""
    for row in rows:
        others = [domain.name for domain in host.holders.get(row.address, ())
                  if domain.uuid != server.uuid]
        if row.address in host.strays:
            others.append(host.strays[row.address])
        if others:
            yield Finding(Code.DEVICE_CONFLICT, row.address,
                          f'it is {row.status} to {server.uuid}',
                          others[0], server.uuid)
        if host.functions is not None and row.address not in host.functions:
            yield Finding(Code.PCI_MISSING, row.address,
                          'libvirt does not list it', server.uuid, server.uuid)


def _departed(
    host: model.Host, server: model.Server, rows: list[model.Row]
) -> Iterator[Finding]:
    where = f'the server lives on {server.host or "no host"}'
    domain = host.domains.get(server.uuid)
    if domain:
        state = 'running' if domain.running else 'stopped'
        for device in sorted(domain.devices):
            yield Finding(
                Code.STALE_DOMAIN, device, f'{where}; its copy is {state}',
                domain.name, server.uuid,
                repairable=not domain.running and server.host is not None)
    for row in rows:
        yield Finding(Code.PCI_ELSEWHERE, row.address, where, server.uuid,
                      server.uuid, repairable=row.address not in host.holders)


def _resident(
    host: model.Host,
    books: model.Books,
    server: model.Server,
    rows: list[model.Row],
) -> Iterator[Finding]:
    domain = host.domains.get(server.uuid)
    in_guest = domain.devices if domain else frozenset()
    adoptable = [
        books.rows[device] for device in sorted(in_guest)
        if device in books.rows and books.rows[device].available
        and len(host.holders[device]) == 1
    ]
    for_ports, stale = entitlement.for_ports(
        server, rows + adoptable, in_guest)
    bound = {port.address for port in server.ports or () if port.bound_here}
    for_flavor = entitlement.for_flavor(
        server.requests,
        [row for row in rows + adoptable
         if row.address not in for_ports and row.address not in bound],
        in_guest, preferred_first=True)
    needed = {**for_flavor, **for_ports}

    for device, request in needed.items():
        row = books.rows[device]
        if row.status != 'allocated' or row.request_id != request.id:
            yield Finding(
                Code.PCI_UNRECORDED, device,
                f'the row is {row.status}, for request {row.request_id}',
                server.uuid, server.uuid, request.id or '', repairable=True)

    # A row may be all that a server has left of a request that we cannot
    # match, so a server that is short keeps everything.
    asked = sum(r.count for r in server.requests if not r.for_port)
    short = len(for_flavor) < asked
    if short:
        yield Finding(Code.SERVER_SHORT, server.uuid,
                      f'its flavor asks for {asked} PCI devices, and it has '
                      f'{len(for_flavor)}', server=server.uuid)
    elif domain and domain.running and not needed.keys() <= domain.live:
        lacking = ', '.join(sorted(needed.keys() - domain.live))
        yield Finding(Code.SERVER_SHORT, server.uuid,
                      f'the running guest lacks {lacking}', server=server.uuid)
    for row in rows:
        if row.address not in needed:
            in_use = row.address in host.holders or row.address in bound
            yield Finding(
                Code.PCI_SURPLUS, row.address,
                f'it is {row.status}, but no request of the server needs it',
                server.uuid, server.uuid,
                repairable=not (in_use or short or server.ports is None))

    yield from _ports(server, for_ports, stale, rows)
    if not short:
        yield from _allocations(books, server, rows)


def _ports(
    server: model.Server,
    needed: dict[str, model.Request],
    stale: list[model.Request],
    rows: list[model.Row],
) -> Iterator[Finding]:
    for request in stale:
        # Nova raises KeyError on a row whose request is gone.
        has_row = any(row.request_id == request.id for row in rows)
        yield Finding(
            Code.PORT_REQUEST_STALE, str(request.port),
            f'request {request.id} has no attached port',
            server=server.uuid, target=str(request.id), repairable=not has_row)
    ports = {port.id: port for port in server.ports or ()}
    for device, request in needed.items():
        port = ports.get(request.port or '')
        if port and not (port.bound_here and port.address == device):
            where = 'this host' if port.bound_here else 'another host'
            yield Finding(
                Code.PORT_MISBOUND, device,
                f'port {port.id} is bound to {port.address} on {where}',
                server.uuid, server.uuid, port.id, repairable=True)


def _allocations(
    books: model.Books, server: model.Server, rows: list[model.Row]
) -> Iterator[Finding]:
    for provider in books.pci_providers:
        allocated = provider.allocations.get(server.uuid, 0)
        used = sum(row.provider == provider.uuid for row in rows)
        if allocated > used:
            device = min(row.pf or row.address for row in books.rows.values()
                         if row.provider == provider.uuid)
            yield Finding(
                Code.ALLOCATION_SURPLUS, device,
                f'placement allocates {allocated}, and the rows {used}',
                server.uuid, server.uuid, provider.uuid, repairable=True)
