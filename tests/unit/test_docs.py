"""The manual and the sample alert rules stay in step with the code."""

import os
import pathlib
import re
import shutil
import subprocess
import unittest

from nova_pci_guard.cli import devices
from nova_pci_guard.cli import fleet
from nova_pci_guard.cli import main
from nova_pci_guard.cli import snapshot
from nova_pci_guard.core import findings

ROOT = pathlib.Path(__file__).resolve().parents[2]
RULES = ROOT / 'etc' / 'prometheus' / 'nova-pci-guard.rules.yml'


def page(name):
    return (ROOT / 'docs' / f'{name}.rst').read_text(encoding='utf-8')


def table_rows(text):
    """The cells of a list-table, less its header and its literal marks."""
    rows = re.split(r'^   \* - ', text.replace('``', ''), flags=re.M)[2:]
    return [[' '.join(cell.split()) for cell in row.split('\n     - ')]
            for row in rows]


class Manual(unittest.TestCase):
    maxDiff = None

    def test_findings_table_is_the_codes_own(self):
        self.assertEqual(
            [[code.value, 'fault' if kind.is_fault else 'notice', kind.meaning,
              kind.action, re.sub(r'\{(\w+)\}', r'<\1>', kind.remedy)]
             for code in findings.Code for kind in [findings.KINDS[code]]],
            table_rows(page('findings')))

    def test_every_command_and_option_is_described(self):
        commands, = (action.choices for action in main.build_parser()._actions
                     if action.dest == 'command')
        text = page('command')
        for name, parser in commands.items():
            self.assertIn(f'nova-pci-guard {name}', text)
            for option in re.findall(r'--[a-z-]+', parser.format_usage()):
                self.assertIn(option, text)

    def test_every_column_status_and_limit_is_described(self):
        text = page('command')
        for name in (*devices.COLUMNS, *fleet.COLUMNS, *fleet.STATUSES):
            self.assertIn(f'``{name}``', text)
        self.assertIn(f'{snapshot.MAX_MIB} MiB', text)
        self.assertIn(f'"version": {snapshot.VERSION}', text)

    def test_every_alert_is_described(self):
        self.assertEqual(set(re.findall(r'alert: (\w+)', RULES.read_text())),
                         set(re.findall(r'NovaPciGuard\w+', page('metrics'))))


@unittest.skipUnless(
    shutil.which('promtool') or os.environ.get('CI') == 'true',
    "promtool is not installed; Debian's prometheus package has it")
class AlertRules(unittest.TestCase):

    def assert_promtool_passes(self, *argv):
        done = subprocess.run(
            ['promtool', *argv], capture_output=True, text=True)
        self.assertEqual(0, done.returncode, done.stdout + done.stderr)

    def test_are_valid(self):
        self.assert_promtool_passes('check', 'rules', RULES)

    def test_fire_on_trouble_only(self):
        self.assert_promtool_passes(
            'test', 'rules', RULES.with_suffix('.test.yml'))
