"""Daemons die and the power fails."""

from tests.rig import cloud
from tests.rig import hardware
from tests.rig.cloud import Server
from tests.rig.progress import check
from tests.rig.progress import eventually
from tests.rig.rig import Rig


def libvirt_restart(rig: Rig) -> None:
    """libvirtd is down for several audits, and nothing is freed."""
    rig.run_compute()
    devices = rig.devices
    devices.hold_in_domain(hardware.VF_A)
    with_vf, with_vgpu = Server.boot('vf'), Server.boot('vgpu')
    mdevs = devices.mdevs()
    rig.expect_finding('pci-held')

    # For longer than mdev_idle_seconds.
    rig.host.run('kill $(cat /run/libvirtd.pid); sleep 30')
    check('the VF stays out of the pool', rig.controller.free_vfs(), 0)
    rig.host.run('libvirtd --daemon')
    rig.wait_for_audits(3)

    check('the guard has recovered', rig.report()['degraded'], False)
    check('the mdev is there', devices.mdevs(), mdevs)
    check('so is its definition', devices.definitions(), mdevs)
    check('its guest runs', devices.of_guest(with_vgpu.uuid), list(mdevs))
    check(
        'the server keeps its VF',
        rig.controller.pci_owners(),
        {hardware.VF_B: with_vf.uuid},
    )
    check('the held VF is withheld', rig.report()['withheld'], [hardware.VF_A])
    check('the compute is enabled', cloud.compute_status(), 'enabled')
    rig.expect_no_valid_host('vf')


def killed_build(rig: Rig) -> None:
    """nova-compute is killed between making an mdev and its domain."""
    rig.run_compute()
    devices = rig.devices
    bystander = Server.boot('both')
    has = devices.of_guest(bystander.uuid)
    mdevs, owners = devices.mdevs(), rig.controller.pci_owners()

    victim = Server.create('both')
    rig.compute.kill(when='[ $(ls /sys/bus/mdev/devices | wc -l) = 2 ]')
    check(
        'the build has an mdev and a VF, but no domain',
        (
            len(devices.mdevs()),
            len(rig.controller.pci_owners()),
            victim.uuid in rig.host.run('virsh list --all --uuid'),
        ),
        (2, 2, False),
    )

    rig.run_compute()
    check('nova fails the build', victim.outcome() != 'ACTIVE', True)
    cloud.delete(victim)
    eventually('only the orphan mdev goes', devices.mdevs, mdevs)
    eventually('no definition of it stays', devices.definitions, mdevs)
    eventually('only its VF is freed', rig.controller.pci_owners, owners)
    check('the other guest runs on', devices.of_guest(bystander.uuid), has)


def power_cycle(rig: Rig) -> None:
    """Guests get their mdevs back, whether transient or only inactive."""
    rig.run_compute()
    devices = rig.devices
    servers = {kind: Server.boot('vgpu') for kind in ('transient', 'defined')}
    had = {kind: devices.of_guest(servers[kind].uuid)[0] for kind in servers}
    parents = devices.mdevs()
    # As nova made them before release 30.
    rig.host.run(f'mdevctl undefine -u {had["transient"]}')

    rig.power_cycle()
    check('autostart has started nothing', devices.mdevs(), {})
    check('one has a definition', [*devices.definitions()], [had['defined']])
    rig.run_compute()

    for kind, server in servers.items():
        server.start()
        mdev = had[kind]
        check(f'{kind}: the same UUID', devices.of_guest(server.uuid), [mdev])
        check(
            f'{kind}: on the allocated GPU',
            [devices.mdevs()[mdev]],
            server.allocated_gpus(),
        )
    check('the mdevs are as before', devices.mdevs(), parents)
