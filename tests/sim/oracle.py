"""Do rows, placement, port bindings and domain XML agree?

It works from the database, placement, neutron and the simulated hardware, and
shares no code with the guard.
"""

import collections
import re


def disagreements(cloud, machines):
    servers = {server['id']: server for server in cloud.servers()}
    found = []
    for machine in machines:
        rows = cloud.rows(machine)
        found += _on_host(cloud, machine, rows, servers)
        for server in servers.values():
            if server['host'] == machine.name:
                found += [
                    f'{server["name"]} ({server["status"]}) {problem}'
                    for problem in _of_server(cloud, machine, rows, server)]
    found += [
        f'{server["name"]} has no host but holds an allocation'
        for server in servers.values()
        if not server['host']
        and cloud.allocation(server['id'])]
    return found


def _on_host(cloud, machine, rows, servers):
    for address, row in rows.items():
        owner = servers.get(row.instance_uuid, {})
        home = owner.get('host')
        if row.status == 'claimed' or (
                row.instance_uuid and home != machine.name):
            yield (f'{address} on {machine.name} is {row.status} to '
                   f'{owner.get("name")}, which is on {home}')
    users = collections.Counter(
        device for domain in machine.domains.values()
        for device in {*domain.config, *(domain.live or ())})
    for device, count in users.items():
        if count > 1:
            yield f'{device} is in {count} domains'


def _asked(specs):
    gpus = int(specs.get('pci_passthrough:alias', ':0').split(':')[1])
    vgpus = sum(int(value) for key, value in specs.items()
                if re.match(r'resources\w*:(VGPU|CUSTOM_)', key))
    return gpus, vgpus


def _of_server(cloud, machine, rows, server):
    uuid = server['id']
    gpus, vgpus = _asked(server['specs'])
    ports = cloud.neutron.list_ports(is_admin=True, device_id=uuid)['ports']
    slots = [port.get('binding:profile', {}).get('pci_slot') for port in ports]
    owned = sorted(address for address, row in rows.items()
                   if (row.instance_uuid, row.status) == (uuid, 'allocated'))
    if len(owned) != gpus + len(ports):
        yield f'asks for {gpus + len(ports)} PCI devices, has rows {owned}'
    if not set(slots) <= set(owned):
        yield f'has ports bound to {slots}, but rows {owned}'
    if any(port['binding:host_id'] != machine.name for port in ports):
        yield 'has a port bound to another host'

    # An evacuated server keeps its old host's allocation, by design.
    prefix = f'{machine.name}_'
    allocation = cloud.allocation(uuid)
    if machine.name not in allocation and (gpus or vgpus or ports):
        yield 'has no allocation on its host'
    children = {name[len(prefix):]: amount
                for name, amount in allocation.items()
                if name.startswith(prefix)}
    parents = {n: a for n, a in children.items() if n.startswith('pci_')}
    if cloud.pci_in_placement:
        allocated = sorted(n.lower() for n in children if n not in parents)
        if allocated != [a for a in owned if a in machine.gpus]:
            yield f'has rows {owned}, but is allocated {allocated}'
    if sum(parents.values()) != vgpus:
        yield f'asks for {vgpus} vGPUs, but is allocated {parents}'

    domain = machine.domains.get(uuid)
    if server['status'] == 'SUSPENDED':
        # Nova takes the ports out of both views until the server resumes.
        owned = [address for address in owned if address not in slots]
    if domain is not None:
        yield from _of_domain(machine, domain, owned, parents)
    elif server['status'] not in ('ERROR', 'SHUTOFF'):
        # A start that fails leaves none, and the next start writes a new one.
        yield 'has no domain'


def _of_domain(machine, domain, owned, parents):
    for label, view in ('persistent', domain.config), ('live', domain.live):
        if view is None:
            continue
        addresses = sorted(device for device in view if ':' in device)
        if addresses != owned:
            yield f'has {addresses} in its {label} XML, but rows {owned}'
        mdevs = [machine.mdevs.get(d) for d in view if ':' not in d]
        placed = collections.Counter(
            mdev.parent_name if mdev and mdev.active else 'nowhere'
            for mdev in mdevs)
        if placed != parents:
            yield (f'has mdevs on {dict(placed)} in its {label} XML, but is '
                   f'allocated {parents}')


def _vgpu_providers(cloud, machine):
    return {name[len(machine.name) + 1:]: uuid
            for uuid, name in cloud.providers().items()
            if name.startswith(f'{machine.name}_pci_')}


def vgpus_allocated(cloud, machine):
    return {
        parent: cloud.placement.get(
            f'/resource_providers/{uuid}/usages').body['usages']['VGPU']
        for parent, uuid in _vgpu_providers(cloud, machine).items()}


def leaks(cloud, machine):
    """Is all that is free on offer, and nothing else?"""
    servers = {s['id'] for s in cloud.servers()}
    foreign = {device for uuid, domain in machine.domains.items()
               if uuid not in servers for device in domain.config}
    free = {address for address, row in cloud.rows(machine).items()
            if row.status == 'available'} - foreign
    if foreign.intersection(machine.vfs):
        free.discard(machine.pf)
    if cloud.pooled(machine) != len(free):
        yield (f'{machine.name} offers {cloud.pooled(machine)} PCI devices, '
               f'but {sorted(free)} are free')
    for parent, uuid in _vgpu_providers(cloud, machine).items():
        stock = cloud.placement.get(
            f'/resource_providers/{uuid}/inventories/VGPU').body
        taken = sum(mdev.parent_name == parent and mdev.uuid in foreign
                    for mdev in machine.mdevs.values())
        if stock['total'] - stock['reserved'] != machine.per_parent - taken:
            yield f'{parent} has {taken} taken, but offers {stock}'
