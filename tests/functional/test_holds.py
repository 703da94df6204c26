"""A device that something holds is never handed out."""


from tests.sim import cloud
from tests.sim import libvirt
from tests.sim import machine as hardware
from tests.sim.cloud import GPU
from tests.sim.cloud import NUMA
from tests.sim.cloud import stock_fails

IN_USE = 'is in use by driver QEMU'


class HeldDevices(cloud.Cloud):

    @stock_fails(IN_USE)
    def test_foreign_domain_is_avoided_with_no_periodic_pass(self):
        host = self.host(gpus=3)
        host.connection.foreign_domain(host.gpus[0], host.gpus[2])
        self.assertEqual([host.gpus[1]], self.devices(self.boot(GPU)))
        line, = self.logged('Withholding', host.gpus[0])
        self.assertIn("held by foreign: the domain's live XML", line)

    def test_device_returns_when_its_holder_goes(self):
        host = self.host(gpus=1)
        holder = host.connection.foreign_domain(*host.gpus)
        self.periodic()
        self.boot_finds_no_host(GPU)
        self.assertEqual('0', self.node(host).stats['failed_builds'])
        self.assertTrue(self.logged(
            'No host has the devices', '1 with too few', 'being withheld'))
        holder.destroy()
        self.periodic()
        self.assertEqual(0, self.pooled(host), 'its definition still holds')
        holder.undefine()
        self.periodic()
        self.boot(GPU)

    def test_refused_claim_tells_the_scheduler(self):
        host = self.host(gpus=1)
        host.connection.foreign_domain(*host.gpus)
        self.boot(GPU, expect='ERROR')
        self.assertEqual([], host.refused)
        self.assertEqual(0, self.pooled(host))

    def test_device_of_a_deleted_server_is_free_at_once(self):
        self.host(gpus=1)
        server = self.boot(GPU)
        self.periodic()
        self.delete(server)
        self.boot(GPU)

    @stock_fails(IN_USE)
    def test_numa_guest_across_a_restart(self):
        host = self.host(gpus=3)
        host.connection.foreign_domain(*host.gpus[::2])
        self.restart(host)
        self.assertEqual([host.gpus[1]],
                         self.devices(self.boot({**GPU, **NUMA})))

    @stock_fails(IN_USE)
    def test_device_hot_plugged_behind_novas_back(self):
        host = self.host(gpus=4)
        first = self.boot(GPU)
        self.periodic()
        spare = sorted(set(host.gpus) - set(self.devices(first)))
        for address in spare[::2]:
            host.domains[first].attachDeviceFlags(libvirt.hostdev(address), 0)
        self.assertEqual([spare[1]], self.devices(self.boot(GPU)))

    def test_device_added_to_a_stopped_domain_behind_novas_back(self):
        host = self.host(gpus=3)
        holder = host.connection.foreign_domain(running=False)
        self.periodic()
        for address in host.gpus[::2]:
            holder.attachDeviceFlags(libvirt.hostdev(address), 0)
        self.assertEqual([host.gpus[1]], self.devices(self.boot(GPU)))

    def test_macvtap_and_vdpa_holders(self):
        host = self.host(vfs=3)
        host.links.update({'vf1': host.vfs[0], '/dev/vdpa-0': host.vfs[2]})
        host.connection.foreign_domain(
            "<interface type='direct'>"
            "<source dev='vf1' mode='passthrough'/></interface>",
            "<interface type='vdpa'><source dev='/dev/vdpa-0'/></interface>")
        server = self.boot(ports=[self.port()])
        self.assertEqual([host.vfs[1]], self.devices(server))

    @stock_fails('Device or resource busy')
    def test_holder_outside_libvirt(self):
        host = self.host(gpus=3)
        for address in host.gpus[::2]:
            host.start_stray(address)
        self.assertEqual([host.gpus[1]], self.devices(self.boot(GPU)))
        self.assertEqual({'stray-holder': 2}, self.report(host)['findings'])
        host.stop_stray(host.gpus[0])
        self.periodic()
        self.boot(GPU)

    def test_nvidia_vf_without_a_type(self):
        host = self.host(gpus=2)
        for address, kind in zip(host.gpus, ('918', '0')):
            host.write_sysfs(f'drivers/nvidia/{address}', '')
            host.write_sysfs(
                f'devices/{address}/nvidia/current_vgpu_type', kind)
        self.assertEqual([host.gpus[0]], self.devices(self.boot(GPU)))
        self.assertEqual({'vf-no-vgpu-type': 1}, self.report(host)['findings'])


class Relatives(cloud.Cloud):

    def test_held_vf_withholds_its_pf_even_after_a_sibling_is_freed(self):
        host = self.host(vfs=2)
        holder = host.connection.foreign_domain(host.vfs[0])
        self.delete(self.boot(ports=[self.port()]))
        self.boot_finds_no_host(ports=[self.port(whole_pf=True)])
        holder.destroy()
        holder.undefine()
        self.periodic()
        self.assertEqual(3, self.pooled(host))

    def test_held_pf_withholds_its_vfs(self):
        host = self.host(vfs=2)
        host.connection.foreign_domain(host.pf)
        self.periodic()
        self.assertEqual({'pci-held': 1, 'pci-related': 2},
                         self.report(host)['findings'])
        self.boot_finds_no_host(ports=[self.port()])

    @stock_fails(IN_USE)
    def test_iommu_group_never_goes_to_two_servers(self):
        self.host(gpus=4, group_size=2)
        servers = [self.post(GPU), self.post(GPU)]
        for server in servers:
            self.expect(server, 'ACTIVE')
        self.boot_finds_no_host(GPU)
        self.delete(servers[0])
        self.boot({'pci_passthrough:alias': 'gpu:2'})


class OtherClaims(cloud.Cloud):

    @stock_fails(IN_USE)
    def test_cold_migration(self):
        self.host(gpus=1)
        server = self.boot(GPU)
        target = self.host('h2', gpus=3)
        target.connection.foreign_domain(*target.gpus[::2])
        self.act(server, 'migrate', expect='VERIFY_RESIZE')
        self.act(server, 'confirmResize')
        self.assertEqual([target.gpus[1]], self.devices(server))
        self.assert_books_true()

    @stock_fails(IN_USE)
    def test_port_attach(self):
        host = self.host(vfs=3)
        server = self.boot()
        host.connection.foreign_domain(*host.vfs[::2])
        self.attach(server, self.port())
        self.assertEqual([], host.refused)
        self.assertEqual([host.vfs[1]], self.devices(server))

    @stock_fails(IN_USE)
    def test_live_migration(self):
        self.host(vfs=1)
        server = self.boot(ports=[self.port()])
        target = self.host('h2', vfs=3)
        target.connection.foreign_domain(*target.vfs[::2])
        self.live_migrate(server, expect=None)
        self.assertEqual([], target.refused)
        self.assertEqual([target.vfs[1]], self.devices(server))
        self.assert_books_true()

    @stock_fails(IN_USE)
    def test_evacuation_whose_source_reconnects(self):
        source = self.host(vfs=1)
        server = self.boot(ports=[self.port()])
        self.host('h2', vfs=1)
        self.evacuate(server)
        self.force_down(source, False)
        self.periodic(passes=2)
        self.boot_finds_no_host(ports=[self.port()])
        self.assertIsNotNone(source.domains[server].live)


class InPlacement(cloud.Cloud):
    pci_in_placement = True

    @stock_fails(IN_USE)
    def test_held_providers_are_skipped_and_come_back(self):
        host = self.host(gpus=3)
        holder = host.connection.foreign_domain(*host.gpus[:2])
        self.restart(host)
        self.assertEqual([host.gpus[2]],
                         self.devices(self.boot({**GPU, **NUMA})))
        self.boot_finds_no_host(GPU)
        holder.destroy()
        holder.undefine()
        self.periodic()
        self.boot({'pci_passthrough:alias': 'gpu:2'})
        self.assert_books_true()


class ComingAndGoing(cloud.Cloud):

    @stock_fails('No valid host')
    def test_device_that_appears(self):
        host = self.host(gpus=1)
        self.boot(GPU)
        added = host.add_gpu(5)
        self.periodic()
        self.assertEqual([added], self.devices(self.boot(GPU)))
        self.assert_books_true()

    @stock_fails('device not found')
    def test_device_that_vanishes_keeps_its_row(self):
        host = self.host(gpus=3)
        for address in host.gpus[::2]:
            host.unplug(hardware.nodedev_name(address))
        self.periodic()
        self.assertEqual([host.gpus[1]], self.devices(self.boot(GPU)))
        host.add_gpu(5)
        self.periodic()
        self.assertEqual('available', self.rows(host)[host.gpus[0]].status)
        self.assertEqual(1, self.pooled(host))
        host.plug_back()
        self.periodic()
        self.assertEqual(3, self.pooled(host))
