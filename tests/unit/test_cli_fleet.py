"""How fleet judges, orders and draws the computes' reports."""

import contextlib
import io
import json
import unittest

from nova_pci_guard.cli import fleet
from nova_pci_guard.core import report

NOW, MAX_AGE = 10000, 600


def row(name, text=None, **fields):
    found = report.Report(**{
        'guard': '0.1.0', 'mode': 'enforce', 'at': NOW, 'degraded': False,
        'findings': {}, 'vgpu_classes': [], 'withheld_count': 0,
        'withheld': [], 'ceilings': {}, **fields})
    stats = {} if text == '' else {report.KEY: text or found.encode()}
    return {**dict.fromkeys(fleet.COLUMNS), 'cell': 'cell1', 'host': name,
            'node': name, **fleet.judge(stats, NOW, MAX_AGE)}


class Fleet(unittest.TestCase):

    def test_worst_first_with_the_exit_code_of_each(self):
        expected = [
            (row('h', degraded=True), 'degraded', 2),
            (row('g', at=NOW - MAX_AGE - 1), 'stale', 2),
            (row('f1', '{'), 'unreadable', 2),
            (row('f2', json.dumps({'version': 99})), 'unreadable', 2),
            (row('e', findings={'pci-held': 3}), 'findings', 1),
            (row('d', findings={'of-a-later-release': 1}), 'findings', 1),
            (row('c', ''), 'unguarded', 2),
            (row('a', findings={'mdev-idle': 9}), 'clean', 0),
            (row('b', at=NOW + 5), 'clean', 0),
        ]
        ordered = fleet.worst_first([each[0] for each in expected[::-1]])
        self.assertEqual(expected, [
            (each, each['status'], fleet.exit_code([each]))
            for each in ordered])

    def test_no_computes_is_not_clean(self):
        self.assertEqual(2, fleet.exit_code([]))

    def test_crowded_host_fits_the_width(self):
        withheld = [f'0000:3b:{slot:02x}.0' for slot in range(30)]
        out = io.StringIO()
        with contextlib.redirect_stdout(out):
            fleet.show([row(
                'compute-gpu-0042.rack17.datacentre.example.org',
                at=NOW - 9000, withheld=withheld, withheld_count=40,
                findings={'port-request-stale': 12, 'pci-held': 40})])
        text = out.getvalue()
        self.assertLessEqual(max(map(len, text.splitlines())), 100)
        for whole in withheld[0], '+37 more', '2h', 'port-request-stale=12':
            self.assertIn(whole, text)
