"""The life of mediated devices."""

from tests.rig import cloud
from tests.rig import hardware
from tests.rig.cloud import Server
from tests.rig.progress import check
from tests.rig.progress import eventually
from tests.rig.rig import Rig

# What stock nova 34 logs when it meets a parent that is not a PCI device.
_STOCK_ERROR = "'NoneType' object has no attribute 'vendor_id'"


def foreign_parent(rig: Rig) -> None:
    """An unconfigured non-PCI mdev parent breaks only stock nova."""
    rig.run_compute(guarded=False)
    rig.host.run('modprobe mtty')
    eventually(
        "stock nova's resource update fails",
        lambda: _STOCK_ERROR in rig.compute.log(),
        True,
    )

    rig.run_compute()
    server = Server.boot('vgpu')
    check('it has an mdev', len(rig.devices.of_guest(server.uuid)), 1)
    check(
        'no resource update failed',
        'Error updating resources' in rig.compute.log(),
        False,
    )
    cloud.delete(server)
    rig.host.run('modprobe --remove mtty')


def mdev_cleanup(rig: Rig) -> None:
    """Idle mdevs are reused; only the guard's own, unheld ones go."""
    rig.run_compute()
    devices = rig.devices
    # One on each GPU, since the scheduler may choose either.
    operators = {devices.create_mdev(gpu): gpu for gpu in hardware.GPUS}
    first = Server.boot('vgpu')
    (reused,) = devices.of_guest(first.uuid)
    check('it reuses an idle mdev', reused in operators, True)
    check('no mdev was created', devices.mdevs(), operators)

    # With no idle one left, the guard has to create the next three.
    (spare,) = operators.keys() - {reused}
    devices.hold_in_domain(spare)
    servers = [Server.create('vgpu') for _ in range(3)]
    for server in servers:
        server.reach('ACTIVE')
    created = [devices.of_guest(server.uuid)[0] for server in servers]
    check('three new mdevs', len(set(created) - operators.keys()), 3)
    check('each is defined', devices.definitions(), devices.mdevs())
    idle, in_domain, in_qemu = created
    staying = devices.mdevs()
    del staying[idle]

    cloud.delete(servers[1])
    devices.hold_in_domain(in_domain)
    cloud.delete(servers[2])
    devices.hold_in_qemu(in_qemu)
    devices.release(spare)
    cloud.delete(first, servers[0])
    eventually('the idle mdev goes', lambda: idle in devices.mdevs(), False)
    rig.wait_for_audits(2)
    check("the operator's and the held stay", devices.mdevs(), staying)
    check('so do only their definitions', devices.definitions(), staying)
    check(
        'placement reserves the one that a domain holds',
        cloud.reserved_vgpus(staying[in_domain]) > 0,
        True,
    )

    devices.release_all()
    eventually('the held go once released', devices.mdevs, operators)
    eventually('and their definitions', devices.definitions, operators)


def wrong_parent(rig: Rig) -> None:
    """After a power cycle, guests' mdevs come back on the other GPU."""
    rig.run_compute()
    devices = rig.devices
    running, stopped = Server.boot('vgpu'), Server.boot('vgpu')
    (mdev,) = devices.of_guest(running.uuid)
    moved = {
        uuid: hardware.other_gpu(gpu) for uuid, gpu in devices.mdevs().items()
    }

    # As a boot script and libvirt's autostart would, before nova is up.
    rig.power_cycle()
    for uuid, gpu in moved.items():
        rig.host.run(f'mdevctl undefine -u {uuid}')
        devices.create_mdev(gpu, uuid)
    rig.host.run(f'virsh start {running.uuid}')
    rig.run_compute()

    stopped.start()
    (restarted,) = devices.of_guest(stopped.uuid)
    eventually(
        'the restarted guest is where placement says',
        stopped.allocated_gpus,
        [devices.mdevs()[restarted]],
    )
    eventually(
        'placement follows the running guest',
        running.allocated_gpus,
        [moved[mdev]],
    )
    check('which keeps its mdev', devices.of_guest(running.uuid), [mdev])
    eventually(
        'no mdev is left over', lambda: set(devices.mdevs()), {mdev, restarted}
    )
    eventually('no finding is left', lambda: rig.report()['findings'], {})
    eventually(
        'nothing stays reserved',
        lambda: [cloud.reserved_vgpus(gpu) for gpu in hardware.GPUS],
        [0, 0],
    )
