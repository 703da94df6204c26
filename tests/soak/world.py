"""A cloud on which any step can be tried, and is then checked.

A step is plain data, so that a run can be replayed on stock nova, or pasted
into a test. A step that does not apply is skipped, and not counted.
"""

import contextlib
from unittest import mock

from keystoneauth1 import exceptions as keystone_errors
from neutronclient.common import exceptions as neutron_errors
from nova.tests.functional.api import client

from tests.sim import cloud
from tests.sim import machine as hardware
from tests.sim import oracle
from tests.sim.cloud import GPU
from tests.sim.cloud import VGPU

FLAVORS = {'gpu': GPU, 'vgpu': VGPU, 'both': {**GPU, **VGPU}, 'none': {},
           'two gpus': {'pci_passthrough:alias': 'gpu:2'}}
LIBVIRT_FAULTS = ('start', 'define', 'attach', 'detach', 'migrate',
                  'create mdev')
FAULTS = (*LIBVIRT_FAULTS, 'neutron', 'placement')
# Operation -> the states that it can start from.
OPERATIONS = {
    'reboot': 'ACTIVE SHUTOFF ERROR',
    'rebuild': 'ACTIVE SHUTOFF ERROR',
    'stop': 'ACTIVE',
    'start': 'SHUTOFF',
    'resize_confirm': 'ACTIVE SHUTOFF',
    'resize_revert': 'ACTIVE SHUTOFF',
    'migrate': 'ACTIVE SHUTOFF',
    'live_migrate': 'ACTIVE',
    'evacuate': 'ACTIVE SHUTOFF ERROR',
    'suspend': 'ACTIVE',
    'resume': 'SUSPENDED',
    'rescue': 'ACTIVE SHUTOFF',
    'unrescue': 'RESCUE',
    'shelve': 'ACTIVE SHUTOFF',
    'unshelve': 'SHELVED_OFFLOADED',
    'attach': 'ACTIVE SHUTOFF',
    'detach': 'ACTIVE SHUTOFF',
    'delete_port': 'ACTIVE',
    'delete': 'ACTIVE SHUTOFF ERROR SUSPENDED RESCUE SHELVED_OFFLOADED',
}
MAX_SERVERS = 4


class Disagreement(AssertionError):
    pass


class World(cloud.Cloud):

    # The world checks this itself, and knows which errors were injected.
    expects_own_errors = True

    def setUp(self):
        super().setUp()
        self.flags(allow_resize_to_same_host=True, shelved_offload_time=0)
        self.guard_options(mdev_idle_seconds=0)
        self.hosts = [self.host(name, gpus=4, vfs=3, parents=2, per_parent=2)
                      for name in ('h1', 'h2')]
        self.foreign = {}
        self.performed = self.left_to_operator = 0

    def perform(self, step):
        kind, *arguments = step
        self._fired = False
        before, touched = self._running_guests(), []
        try:
            done = getattr(self, f'_step_{kind}')(touched, *arguments)
        except client.OpenStackApiException as exc:
            # Nova refused the request, or an injected fault reached the API.
            done = exc.response.status_code != 409
        self.settle()
        if done is False:
            return
        self.performed += 1
        self._check_undisturbed(before, touched)
        before = self._running_guests()
        self.periodic(passes=2)
        self._check_undisturbed(before, ())
        if self._fired and touched and self._left_to_the_operator(touched[0]):
            self.left_to_operator += 1
            self.delete(touched[0])
            self.periodic(passes=2)
        self._check_books()

    def _left_to_the_operator(self, server):
        """A failure left the server itself short, and the guard said so.

        It may not touch a running guest, or choose a flavor for it.
        """
        return any(
            self.logged(f'Found [{code}]', server)
            and code in self.report(host)['findings']
            for code in ('server-short', 'flavor-mismatch')
            for host in self.hosts)

    # Checks

    def _running_guests(self):
        return {(host.name, uuid): (domain, sorted(domain.live))
                for host in self.hosts
                for uuid, domain in host.domains.items()
                if domain.live is not None}

    def _check_undisturbed(self, before, touched):
        after = self._running_guests()
        for (host, uuid), state in before.items():
            if uuid not in touched and after.get((host, uuid)) != state:
                raise Disagreement(f'guest {uuid} on {host} was disturbed')

    def _check_books(self):
        found = oracle.disagreements(self, self.hosts)
        for host in self.hosts:
            found += oracle.leaks(self, host)
            found += [text for text in host.refused if 'in use' in text]
        found += self.logged('The guard failed')[self._injected_errors:]
        if found:
            raise Disagreement('; '.join(found))

    # Faults

    _injected_errors = 0

    @contextlib.contextmanager
    def _fault(self, fault):
        """Fail the next call of that kind, on whichever host makes it."""
        armed = [True]

        def once(call, error):
            def failing(*args, **kwargs):
                if armed:
                    armed.clear()
                    self._fired = True
                    raise error
                return call(*args, **kwargs)
            return failing

        with contextlib.ExitStack() as stack:
            if fault == 'neutron':
                stack.enter_context(mock.patch.object(
                    self.neutron, 'update_port',
                    once(self.neutron.update_port,
                         neutron_errors.ServiceUnavailable())))
            for host in self.hosts:
                if fault == 'placement':
                    placement = self.computes[host.name].manager.reportclient
                    stack.enter_context(mock.patch.object(
                        placement, 'get',
                        once(placement.get, keystone_errors.ConnectFailure())))
                elif fault in LIBVIRT_FAULTS:
                    stack.callback(host.hooks.clear)
                    host.once(fault, once(
                        lambda: None, hardware.error(f'injected {fault}')))
            yield
            self.settle()
        if fault == 'placement':
            # The guard logs an outage that it steps over, as it should.
            self._injected_errors = len(self.logged('The guard failed'))

    # Steps

    def _step_boot(self, touched, flavor, with_port, fault):
        if len(self.servers()) >= MAX_SERVERS:
            return False
        with self._fault(fault):
            server = self.post(
                FLAVORS[flavor], ports=[self.port()] if with_port else ())
        if not self.show(server)['OS-EXT-SRV-ATTR:host']:
            self.delete(server)

    def _step_operate(self, touched, index, choice, flavor, fault):
        servers = sorted(self.servers(), key=lambda s: s['name'])
        if not servers:
            return self._step_boot(touched, flavor, choice % 2, fault)
        server = servers[index % len(servers)]
        possible = [name for name, states in OPERATIONS.items()
                    if server['status'] in states.split()] or ['delete']
        name = possible[choice % len(possible)]
        self.last_operation = f'{name} {server["name"]} ({server["status"]})'
        touched.append(server['id'])
        if name == 'evacuate':
            return self._evacuate(server['id'], fault)
        with self._fault(fault):
            return self._operate(name, server['id'], FLAVORS[flavor])

    def _operate(self, name, server, specs):
        ports = [port['id'] for port in self.neutron.list_ports(
            is_admin=True, device_id=server)['ports']]
        if name in ('reboot', 'rebuild', 'live_migrate'):
            getattr(self, name)(server, expect=None)
        elif name in ('resize_confirm', 'resize_revert', 'migrate'):
            self._move(name, server, specs)
        elif name == 'delete':
            self.delete(server)
        elif name == 'attach':
            self.attach(server, self.port())
        elif name in ('detach', 'delete_port'):
            if not ports:
                return False
            (self.detach if name == 'detach' else self.delete_port)(
                server, ports[0])
        else:
            action = f'os-{name}' if name in ('start', 'stop') else name
            self.act(server, action, {} if name == 'rescue' else None, None)

    def _move(self, name, server, specs):
        if name == 'migrate':
            self.act(server, 'migrate', expect=None)
        else:
            self.resize(server, specs, expect=None)
        if self.show(server)['status'] == 'VERIFY_RESIZE':
            self.periodic(passes=2)
            self.act(server, 'revertResize' if name == 'resize_revert'
                     else 'confirmResize', expect=None)

    def _evacuate(self, server, fault):
        source = self.where(server)
        try:
            with self._fault(fault):
                self.evacuate(server, expect=None)
        finally:
            # As an operator must: the old host comes back with a restart.
            self.restart(source)
            self.force_down(source, False)

    def _step_foreign(self, touched, index, kind):
        """A holder that nova does not know comes, or goes."""
        host = self.hosts[index % len(self.hosts)]
        domain = self.foreign.pop(host.name, None)
        if domain:
            touched.append(domain.UUIDString())
            domain.destroy()
            domain.undefine()
            for mdev in filter(None, map(host.mdevs.get, domain.config)):
                mdev.destroy()
            return True
        named = {d for domain in host.domains.values() for d in domain.config}
        if kind == 'mdev':
            # Room that placement has promised is not the holder's to take.
            promised = oracle.vgpus_allocated(self, host)
            free = [host.make_mdev(parent).uuid for parent in [
                p for p in host.parents if promised[p] < host.per_parent
                and host.room(p, hardware.TYPE_A)][:1]]
        else:
            rows = self.rows(host)
            free = [address for address in getattr(host, kind)
                    if rows[address].is_available() and address not in named]
        if not free:
            return False
        self.foreign[host.name] = host.connection.foreign_domain(free[0])

    def _step_restart(self, touched, index, power_cycle):
        host = self.hosts[index % len(self.hosts)]
        if power_cycle:
            if host.name in self.foreign:
                self._step_foreign(touched, index, None)
            touched += host.domains
            # Every other mdev is transient.
            for mdev in list(host.mdevs.values())[::2]:
                mdev.defined = False
            host.power_cycle()
        self.restart(host)
