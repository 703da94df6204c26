"""The explain command: the full evidence for one device or server."""

from __future__ import annotations

import argparse
from typing import Iterator
from typing import Tuple

from nova_pci_guard.cli import audit
from nova_pci_guard.cli import devices
from nova_pci_guard.cli import outcome
from nova_pci_guard.cli import output
from nova_pci_guard.cli import snapshot
from nova_pci_guard.cli import verdict
from nova_pci_guard.core import findings
from nova_pci_guard.core import model

# The account, and one thing that it says.
Facts = Iterator[Tuple[str, str]]
COLUMNS = ('subject', 'account', 'says')
_SHORTEST_PREFIX = 8


def run(args: argparse.Namespace) -> int:
    taken = audit.read(args)
    evidence = _Evidence(taken)
    subject = evidence.resolve(args.subject)
    is_server = subject in evidence.servers
    subjects = evidence.with_dependants(subject)
    rows = [dict(zip(COLUMNS, (each, *fact)))
            for each in subjects for fact in evidence.facts(each)]
    found = [
        f for f in verdict.find(taken)
        if f.code is findings.Code.SOURCE_UNREADABLE or subject == f.server
        or devices.canonical(f.device) in subjects
        or devices.canonical(f.target) == subject]
    code = verdict.exit_code(found)
    if output.for_people(args):
        output.say(audit.headline(taken))
        for each in subjects:
            print()
            output.say(f'{"Server" if each in evidence.servers else "Device"} '
                       f'{each}')
            output.table([row for row in rows if row['subject'] == each],
                         COLUMNS[1:], {devices.UNKNOWN: output.YELLOW})
        verdict.show(taken, found)
    else:
        output.for_programs(args, {
            **audit.header(taken), 'status': outcome.STATUS[code],
            'subject': subject, 'kind': 'server' if is_server else 'device',
            'evidence': rows,
            'findings': [verdict.record(taken, f) for f in found],
        }, rows, COLUMNS)
    return code


class _Evidence:

    def __init__(self, taken: snapshot.Snapshot) -> None:
        self._taken = taken
        host, books = self._host, self._books = taken.host, taken.books
        self._devices = devices.Devices(taken)
        self._providers = [*books.pci_providers,
                           *books.vgpu_providers.values()]
        self.servers = {
            *books.servers, *host.domains,
            *(row.server for row in books.rows.values() if row.server),
            *(uuid for each in self._providers for uuid in each.allocations)}

    def resolve(self, text: str) -> str:
        name = devices.canonical(text)
        known = {*self._devices.names, *self._host.parents, *self.servers,
                 *(self._host.functions or ())}
        if name in known:
            return name
        matches = {d.uuid for d in self._host.domains.values()
                   if d.name == name}
        if not matches and len(name) >= _SHORTEST_PREFIX:
            matches = {each for each in known if each.startswith(name.lower())}
        if len(matches) == 1:
            return matches.pop()
        if matches:
            raise outcome.CommandError(
                f'{name} could be any of {", ".join(sorted(matches))}')
        unread = ', '.join(self._taken.errors)
        raise outcome.CommandError(
            f'{self._taken.node} has no device, server or domain {name}'
            + (f', as far as is known without {unread}' if unread else ''))

    def with_dependants(self, subject: str) -> list[str]:
        """A server with its devices, or a parent with its mdevs."""
        domain = self._host.domains.get(subject)
        return [subject, *sorted({
            *(domain.devices if domain else ()),
            *(row.address for row in self._books.rows.values()
              if row.server == subject),
            *(uuid for uuid in self._host.mdevs
              if self._devices.parent(uuid) == subject)})]

    def facts(self, subject: str) -> Facts:
        if subject in self.servers:
            return self._of_server(subject)
        return self._of_device(subject)

    def _of_device(self, device: str) -> Facts:
        summary = self._devices.record(device)
        details = [*self._hardware(device), *self._bookkeeping(device)]
        for account in (*devices.ACCOUNTS, 'quarantine', 'state file'):
            if summary.get(account):
                yield account, summary[account]
            yield from (fact for fact in details if fact[0] == account)

    def _hardware(self, device: str) -> Facts:
        host = self._host
        for domain in host.holders.get(device, ()):
            yield 'libvirt', f'{_domain(domain)}: {_views(domain, device)}'
        function = (host.functions or {}).get(device)
        if function:
            yield 'libvirt', (
                f'{function.vendor_id}:{function.product_id}, IOMMU group '
                f'{output.as_text(function.iommu_group)}'
                + (f', a VF of {function.pf}' if function.pf else ''))
        parent = host.parents.get(self._devices.libvirt_name(device))
        for mdev_type, room in parent.room.items() if parent else ():
            yield 'libvirt', f'can make {room} more of {mdev_type}'
        for mdev_type, limit in parent.card_limits.items() if parent else ():
            yield 'kernel', f'the card holds {limit} of {mdev_type}'
        mdev = host.mdevs.get(device)
        if mdev:
            state = 'active' if mdev.active else 'only defined'
            yield 'libvirt', f'{mdev.type} on {mdev.parent}, {state}'
        if device in host.strays:
            yield 'kernel', f'held by {host.strays[device]}'
        if device in host.typeless_vfs:
            yield 'kernel', 'current_vgpu_type is 0'
        if device in host.owned:
            yield 'state file', f'the guard created it on {host.owned[device]}'
        if device in host.incoming:
            yield 'state file', f'kept for incoming {host.incoming[device]}'

    def _bookkeeping(self, device: str) -> Facts:
        row = self._books.rows.get(device)
        if row and row.server:
            yield 'nova', f'for request {output.as_text(row.request_id)}'
        provider = self._devices.provider(device)
        if provider:
            yield 'placement', f'provider {provider.uuid}'
            for consumer, amount in provider.allocations.items():
                yield 'placement', f'it allocates {amount} to {consumer}'

    def _of_server(self, uuid: str) -> Facts:
        server = self._books.servers.get(uuid)
        domain = self._host.domains.get(uuid)
        unread = self._taken.errors
        if server:
            yield from _records_of(server)
        elif 'nova' in unread:
            yield 'nova', devices.UNKNOWN
        elif domain and not domain.devices:
            yield 'nova', 'gives it no device here'
        else:
            yield 'nova', 'has no such server'
        if 'placement' in unread:
            yield 'placement', devices.UNKNOWN
        for provider in self._providers:
            if uuid in provider.allocations:
                yield 'placement', (f'{provider.allocations[uuid]} from '
                                    f'provider {provider.uuid}')
        if domain:
            yield 'libvirt', _domain(domain)
        else:
            yield 'libvirt', (devices.UNKNOWN if 'libvirt domains' in unread
                              else 'has no such domain')


def _records_of(server: model.Server) -> Facts:
    yield 'nova', f'lives on {server.host or "no host"}' + (
        '; an operation is in progress' if server.busy else '')
    for request in server.requests:
        products = ' or '.join(f'{vendor or "*"}:{product or "*"}'
                               for vendor, product in request.products)
        purpose = f'port {request.port}' if request.for_port else 'its flavor'
        yield 'nova', (f'request {output.as_text(request.id)}: '
                       f'{request.count} of {products or "*"} for {purpose}')
    if server.ports is None:
        yield 'neutron', devices.UNKNOWN
    for port in server.ports or ():
        where = 'this host' if port.bound_here else 'another host'
        yield 'neutron', (f'port {port.id} is bound to '
                          f'{port.address or "no address"} on {where}')


def _domain(domain: model.Domain) -> str:
    state = 'running' if domain.running else 'stopped'
    return f'{state} domain {domain.name} ({domain.uuid})'


def _views(domain: model.Domain, device: str) -> str:
    views = [name for name, named in (
        ('live', domain.live), ('persistent', domain.defined),
    ) if device in named]
    return f'in its {" and ".join(views)} XML' + (
        ', through macvtap or vDPA' if device in domain.indirect else '')
