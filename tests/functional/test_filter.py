"""The filter, in a real scheduler."""

import json

from tests.sim import cloud
from tests.sim.cloud import GPU
from tests.sim.cloud import VGPU


class Scheduling(cloud.Cloud):

    def test_fleet_with_no_guarded_compute(self):
        self.host('h1', guarded=False)
        host = self.host('h2', guarded=False, gpus=1)
        self.guard_options(reject_unreliable_reports=True)
        self.assertIs(host, self.where(self.boot(GPU)))
        self.boot_finds_no_host(GPU)
        self.assertTrue(self.logged('2 with too few free PCI devices'))

    def test_multi_create_counts_only_what_is_really_free(self):
        for name in 'h1', 'h2':
            host = self.host(name, gpus=2)
            host.connection.foreign_domain(host.gpus[0])
        self.periodic()
        self.boot(GPU, min_count=2)
        self.assertEqual({('h1', 'ACTIVE'), ('h2', 'ACTIVE')}, {
            (server['OS-EXT-SRV-ATTR:host'], server['status'])
            for server in self.api.get_servers()})

    def test_refused_claim_goes_to_an_alternate(self):
        first, second = self.host('h1', gpus=1), self.host('h2', gpus=1)
        # The emptier host comes first, and its holder is news to it.
        self.boot(host=second)
        first.connection.foreign_domain(*first.gpus)
        self.assertIs(second, self.where(self.boot(GPU)))
        self.assertTrue(self.logged('Withholding'))

    def test_rebuild_to_a_new_image_on_a_full_host(self):
        self.host(gpus=1)
        server = self.boot(GPU)
        self.act(server, 'rebuild',
                 {'imageRef': 'a2459075-d96c-40d5-893e-577ff92e721c'})

    def test_unreliable_reports(self):
        host = self.host(gpus=4, parents=1)
        good = self.report(host)

        def publish(text):
            node = self.node(host)
            node.stats = {**node.stats, 'pci_guard': text}
            node.save()

        for doubt, text in {
            'stale': json.dumps({**good, 'at': good['at'] - 601}),
            'degraded': json.dumps({**good, 'degraded': True}),
            'newer': json.dumps({'version': 2}),
            'garbled': '{"version": 1, "at',
        }.items():
            self.guard_options(reject_unreliable_reports=True)
            publish(text)
            self.boot_finds_no_host(VGPU if doubt == 'stale' else GPU)
            self.assertTrue(self.logged(f'1 with a {doubt} report'))
            if doubt == 'garbled':
                self.boot()

            self.guard_options(reject_unreliable_reports=False)
            publish(text)
            self.boot(GPU)
            self.assertTrue(self.logged('WARNING', f'report is {doubt}: h1'))
