"""The textfile that the driver writes for the node exporter."""

import os
import pathlib
import re
import time

from prometheus_client import parser

from tests.sim import cloud
from tests.sim.cloud import GPU

ROOT = pathlib.Path(__file__).parents[2]
NAME = r'\bnova_pci_guard_[a-z_]+'


class Metrics(cloud.Cloud):

    def setUp(self):
        super().setUp()
        # The simulated hosts have no disks, and so stub this out.
        self.patch('os.rename', os.replace)
        self.path = pathlib.Path(self.directory, 'textfiles', 'guard.prom')
        self.guard_options(metrics_file=str(self.path))

    def samples(self):
        families = parser.text_string_to_metric_families(self.path.read_text())
        return [sample for family in families for sample in family.samples]

    def value(self, name, **labels):
        found, = (s.value for s in self.samples()
                  if s.name == f'nova_pci_guard_{name}'
                  and labels.items() <= s.labels.items())
        return found

    def test_follows_holds_repairs_outages_and_errors(self):
        self.path.parent.mkdir()
        host = self.host(gpus=3)
        self.assertEqual(0, self.value('findings', code='pci-held'))
        server = self.boot(GPU)
        held, surplus = set(host.gpus) - set(self.devices(server))
        host.connection.foreign_domain(held, name='evil"} 1\nforged 1')
        self.give_rows(server, [surplus])
        self.restart(host)
        self.periodic(passes=2)

        self.assertEqual(
            1, self.value('findings', code='pci-held', severity='fault'))
        self.assertEqual(1, self.value('withheld_devices'))
        self.assertEqual(1, self.value('repairs_total', code='pci-surplus'))
        self.assertEqual(1, self.value('info', mode='enforce'))
        self.assertGreater(self.value('scan_duration_seconds'), 0)
        self.assertNotIn('forged', self.path.read_text())
        last_good = self.value('last_good_scan_timestamp_seconds')
        self.assertAlmostEqual(time.time(), last_good, delta=60)

        self.until(lambda: time.time() > last_good + 1)
        state_file = pathlib.Path(self.directory, 'pci_guard', 'h1.json')
        state_file.parent.mkdir(exist_ok=True)
        state_file.write_text('{')
        self.periodic()
        self.assertEqual(1, self.value('degraded'))
        self.assertEqual(
            last_good, self.value('last_good_scan_timestamp_seconds'))

        self.assertEqual(0, self.value('errors_total'))
        self.expects_own_errors = True
        # No outside failure gets this far, so the fault has to be planted.
        self.patch('nova_pci_guard.core.ledger.find', None)
        self.periodic()
        self.assertEqual(1, self.value('errors_total'))

        written = {sample.name for sample in self.samples()}
        documented, alerted = (
            set(re.findall(NAME, (ROOT / path).read_text())) for path in (
                'docs/metrics.rst', 'etc/prometheus/nova-pci-guard.rules.yml'))
        self.assertEqual(written, documented)
        self.assertEqual(set(), alerted - written)

    def test_unwritable_file_is_logged_once_and_harms_nothing(self):
        host = self.host(gpus=1)
        self.boot(GPU)
        self.periodic()
        line, = self.logged('Cannot write [pci_guard] metrics_file')
        self.assertIn('No such file or directory', line)
        self.assertFalse(self.report(host)['degraded'])
        self.path.parent.mkdir()
        self.periodic()
        self.assertEqual(0, self.value('degraded'))
