"""The five failures that operators report, for the tests and the demo.

Each stages its failure on a cloud, and returns what really happened.
"""

import collections
import inspect

from nova.compute import claims

from tests.sim.cloud import GPU
from tests.sim.cloud import VGPU
from tests.sim.machine import error

Outcome = collections.namedtuple('Outcome', 'right text')

# The cause of the fourth, which newer releases have mended.
ABORTS_A_CLONE = 'instance_ref' not in inspect.getsource(claims.Claim.abort)


def busy_vf(cloud):
    """A VF that a running guest holds is offered to a new server"""
    host = cloud.host(vfs=1)
    cloud.delete_while_down(cloud.boot(ports=[cloud.port()]))
    cloud.periodic()
    server = cloud.boot(ports=[cloud.port()], expect=None)
    if host.refused:
        return Outcome(False, f'the build failed: {host.refused[0]}')
    fault = cloud.show(server).get('fault', {}).get('message', '')
    return Outcome('No valid host' in fault,
                   f'no build was tried: {fault.strip()}')


def rebuild_adds_gpus(cloud):
    """A server with 3 GPU rows, whose flavor asks for 1, is rebuilt"""
    host = cloud.host(gpus=3)
    server = cloud.boot(GPU)
    cloud.give_rows(server, set(host.gpus) - set(cloud.devices(server)))
    cloud.restart(host)
    cloud.rebuild(server)
    given = len(cloud.devices(server))
    cloud.periodic(passes=2)
    rows = sum(row.status == 'allocated' for row in cloud.rows(host).values())
    return Outcome((given, rows) == (1, 1),
                   f'the guest has {given} GPU(s); {rows} row(s) allocated')


def idle_mdevs(cloud):
    """Two vGPU servers come and go on a card of 6 VFs that holds 2"""
    cloud.guard_options(mdev_idle_seconds=0)
    host = cloud.host(cards=1, card_vfs=6, per_card=2)
    offered = [cloud.vgpus_on_offer()]
    for server in cloud.boot(VGPU), cloud.boot(VGPU):
        cloud.delete(server)
    cloud.periodic(passes=2)
    offered.append(cloud.vgpus_on_offer())
    return Outcome(
        offered == [2, 2] and not host.mdevs,
        f'{offered[0]} vGPUs offered before, {offered[1]} after; '
        f'{len(host.mdevs)} idle mdev(s) left')


def reschedule(cloud):
    """A build fails on one host and is rescheduled to another"""
    hosts = [cloud.host('h1', gpus=2), cloud.host('h2', gpus=2)]

    def fail_first_start():
        for host in hosts:
            host.hooks.clear()
        raise error('injected start failure')
    for host in hosts:
        host.once('start', fail_first_start)
    server = cloud.boot(GPU, expect=None)
    most = max(len(devices) for host in hosts for devices in host.started)
    status = cloud.show(server)['status']
    return Outcome((most, status) == (1, 'ACTIVE'),
                   f'the second host was given {most} GPU(s); {status}')


def host_reboot(cloud):
    """The host reboots, and a stopped server's mdev is gone"""
    host = cloud.host(parents=2)
    server = cloud.boot(VGPU)
    uuid, = cloud.devices(server)
    parent = host.mdevs[uuid].parent_name
    cloud.stop(server)
    host.mdevs[uuid].defined = False
    host.power_cycle()
    try:
        cloud.restart(host)
    except Exception as exc:
        return Outcome(False, f'nova-compute does not start: {exc}')
    cloud.act(server, 'os-start', expect=None)
    if cloud.show(server)['status'] != 'ACTIVE':
        return Outcome(False, f'the guest does not start: {host.refused[0]}')
    same = cloud.devices(server) == [uuid] and (
        host.mdevs[uuid].parent_name == parent)
    return Outcome(same, 'the guest starts with '
                   + ('the same mdev, on its allocated GPU' if same
                      else 'another mdev'))


ALL = busy_vf, rebuild_adds_gpus, idle_mdevs, reschedule, host_reboot
