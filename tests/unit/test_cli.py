"""audit and explain on snapshots, and how the command takes bad input."""

import contextlib
import copy
import io
import json
import os
import pathlib
import shlex
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import yaml

from nova_pci_guard.cli import main

PF, HELD, USED = '0000:3b:00.0', '0000:3b:00.1', '0000:3b:00.2'
GPU, PARENT = '0000:af:00.0', 'pci_0000_af_00_0'
SERVER = 'a1b2c3d4-0000-4000-8000-00000000000a'
FOREIGN = 'f0e1d2c3-0000-4000-8000-00000000000f'
MDEV = 'cdcdcdcd-0000-4000-8000-00000000000c'
PORT = 'babababa-0000-4000-8000-00000000000b'

# Spelled out, since every later release must go on reading it.
VERSION_1 = {
    'format': 'nova-pci-guard snapshot', 'version': 1, 'taken_by': '0.1.0',
    'taken_at': 1800000000, 'node': 'gpu7', 'mode': 'enforce',
    'reported_at': 1799999988,
    'policy': {'enforce': True, 'mdev_cleanup': 'owned', 'card_limits': {},
               'ignore': []},
    'host': {
        'domains': {
            SERVER: {'uuid': SERVER, 'name': 'instance-0000002a',
                     'running': True, 'live': [USED, MDEV],
                     'defined': [USED, MDEV], 'indirect': []},
            FOREIGN: {'uuid': FOREIGN, 'name': 'lab', 'running': False,
                      'live': [], 'defined': [HELD], 'indirect': []}},
        'functions': {
            address: {'address': address, 'vendor_id': '8086',
                      'product_id': '154c', 'pf': pf, 'iommu_group': group}
            for group, (address, pf) in enumerate(
                [(PF, None), (HELD, PF), (USED, PF), (GPU, None)])},
        'mdevs': {MDEV: {'uuid': MDEV, 'name': 'mdev_cd', 'parent': PARENT,
                         'type': 'nvidia-11', 'active': True}},
        'parents': {PARENT: {'name': PARENT, 'room': {'nvidia-11': 3},
                             'card': None, 'card_limits': {}}},
        'strays': {}, 'typeless_vfs': [], 'owned': {MDEV: PARENT},
        'incoming': {}, 'quarantine': {}, 'errors': {}},
    'books': {
        'rows': {
            address: {'address': address, 'status': status, 'pf': PF,
                      'server': server, 'request_id': server and 'r1',
                      'vendor_id': '8086', 'product_id': '154c',
                      'provider': None}
            for address, status, server in [
                (HELD, 'available', None), (USED, 'allocated', SERVER)]},
        'unlisted': [],
        'servers': {SERVER: {
            'uuid': SERVER, 'host': 'gpu7', 'lives_here': True, 'busy': False,
            'requests': [{'id': 'r1', 'count': 1, 'for_port': True,
                          'port': PORT, 'products': [[None, None]]}],
            'ports': [{'id': PORT, 'address': USED, 'bound_here': True}]}},
        'offers': {PARENT: {'type': 'nvidia-11', 'resource_class': 'VGPU'}},
        'vgpu_providers': {PARENT: {'uuid': 'p1', 'allocations': {SERVER: 1}}},
        'pci_providers': [], 'errors': {}},
}


class Terminal(io.StringIO):
    def isatty(self):
        return True


class SnapshotCase(unittest.TestCase):

    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.path = pathlib.Path(directory.name, 'snapshot.json')
        self.fields = copy.deepcopy(VERSION_1)
        self.host, self.books = self.fields['host'], self.fields['books']

    def command(self, *argv, content=None, stdout=io.StringIO):
        if content is None:
            content = json.dumps(self.fields).encode()
        self.path.write_bytes(content)
        out, err = stdout(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            self.code = main.main([*argv, '--from', str(self.path)])
        self.stderr = err.getvalue()
        return out.getvalue()

    def document(self, *argv):
        return json.loads(self.command(*argv, '-f', 'json'))

    def codes(self):
        return [f['code'] for f in self.document('audit')['findings']]

    def assert_refused(self, message, *argv, **kwargs):
        self.assertEqual('', self.command(*argv, **kwargs))
        self.assertEqual(2, self.code)
        line, = self.stderr.splitlines()
        self.assertIn(message, line)


class Audit(SnapshotCase):

    def test_table_groups_devices_by_card(self):
        rows = [[cell.strip() for cell in line.split('|')[1:-1]]
                for line in self.command('audit').splitlines() if '|' in line]
        self.assertEqual([
            ['Card', 'Device', 'Nova', 'Placement', 'Neutron', 'Libvirt',
             'Kernel'],
            ['3b:00', HELD, 'available', '-', '-', 'lab (off)', '-'],
            ['', USED, 'allocated a1b2c3d4', '-', 'babababa',
             'instance-0000002a', '-'],
            ['af:00', GPU, 'offers nvidia-11', '1 used', '-', 'room for 3',
             '-'],
            ['', 'cdcdcdcd', '-', 'a1b2c3d4', '-', 'instance-0000002a', '-'],
        ], rows)

    def test_json_fields(self):
        found = self.document('audit')
        self.assertEqual({
            'card': '0000:3b:00', 'device': USED, 'kind': 'pci',
            'nova': f'allocated {SERVER}', 'placement': None, 'neutron': PORT,
            'libvirt': 'instance-0000002a', 'kernel': None,
            'quarantine': None, 'findings': [],
        }, found.pop('devices')[1])
        self.assertEqual({
            'node': 'gpu7', 'taken_at': '2027-01-15T08:00:00Z',
            'mode': 'enforce', 'report_age': 12, 'status': 'findings',
            'findings': [{
                'code': 'pci-held', 'fault': True, 'device': HELD,
                'holder': 'lab', 'server': None, 'handled': True,
                'evidence': mock.ANY, 'remedy': mock.ANY,
                'action': 'The guard withholds the device.'}],
        }, found)

    def test_other_formats(self):
        self.assertEqual(self.document('audit'),
                         yaml.safe_load(self.command('audit', '-f', 'yaml')))
        self.assertEqual(
            f'{HELD} pci-held\n{USED} -\n{GPU} -\n{MDEV} -\n', self.command(
                'audit', '-f', 'value', '-c', 'Device', '-c', 'findings'))
        self.assertEqual({'kind': 'mdev'},
                         self.document('audit', '-c', 'kind')[-1])
        self.assert_refused('no column nope', 'audit', '-c', 'nope')

    def test_exit_codes(self):
        self.assertEqual((['pci-held'], 1), (self.codes(), self.code))
        del self.host['domains'][FOREIGN]
        self.assertEqual(([], 0), (self.codes(), self.code))
        self.host['quarantine'][HELD] = 'flaps'
        self.assertEqual((['quarantined'], 0), (self.codes(), self.code))
        self.books['errors']['placement'] = 'refused'
        self.assertNotIn('Clean', self.command('audit'))
        self.assertEqual(2, self.code)

    def test_quarantine_shows_while_a_server_has_the_device(self):
        self.host['quarantine'][USED] = 'flaps'
        self.assertIn(f'{USED} is quarantined: flaps', self.command('audit'))

    def test_says_why_the_guard_does_not_act(self):
        self.fields['policy']['ignore'] = ['pci-held']
        for mode, cause in (('enforce', 'ignore lists pci-held'),
                            ('observe', 'observe mode'), ('off', 'is off'),
                            ('unknown', 'unknown whether')):
            self.fields['mode'] = mode
            finding, = self.document('audit')['findings']
            self.assertFalse(finding['handled'])
            self.assertIn(cause, finding['action'])

    def test_promises_no_repair_that_the_guard_would_refuse(self):
        self.books['rows'][HELD].update(status='allocated', server=SERVER)
        surplus, = (f for f in self.document('audit')['findings']
                    if f['code'] == 'pci-surplus')
        self.assertFalse(surplus['handled'])
        self.assertIn(f'reboot --hard {SERVER}', surplus['remedy'])

    def test_unseen_domains_make_nothing_idle_or_stray(self):
        self.host.update(domains={}, strays={MDEV: 'qemu', HELD: 'qemu'},
                         errors={'libvirt domains': 'refused'})
        self.assertEqual(['source-unreadable'], self.codes())
        self.assertEqual({'unknown'}, {
            row['libvirt'] for row in self.document('audit')['devices']})

    def test_names_and_reasons_stay_text(self):
        name = "x'; reboot #\x1b]0;t\x07\r\n[forged]\u202e" + 'long' * 60
        self.host['domains'][FOREIGN]['name'] = name
        self.host['quarantine'][USED] = '\u6f22' * 200 + name
        for argv in (['audit'], ['explain', HELD], ['explain', USED],
                     ['audit', '-c', 'libvirt', '-c', 'quarantine']):
            for line in self.command(*argv).split('\n'):
                self.assertTrue(line.isprintable(), line)
                self.assertFalse(line.startswith('[forged]'), line)
                if line.startswith('|'):
                    self.assertLessEqual(
                        len(line) + line.count('\u6f22'), 100, line)
        self.assertEqual(
            4, len(self.command('audit', '-f', 'value').splitlines()))
        finding, = self.document('audit')['findings']
        self.assertEqual(name, finding['holder'])
        self.assertEqual(name, shlex.split(finding['remedy'])[-1])

    @mock.patch.dict(os.environ, TERM='xterm', NO_COLOR='')
    def test_colour_on_a_terminal_only(self):
        self.assertNotIn('\x1b', self.command('audit'))
        self.assertIn('\x1b[31m[pci-held]',
                      self.command('audit', stdout=Terminal))
        os.environ['NO_COLOR'] = '1'
        self.assertNotIn('\x1b', self.command('audit', stdout=Terminal))


class Explain(SnapshotCase):

    def subject(self, text):
        return self.document('explain', text)['subject']

    def test_spellings_of_one_device(self):
        for text in (GPU, 'AF:00.0', PARENT, '00000000:AF:00.0', f' {GPU}\r'):
            self.assertEqual(GPU, self.subject(text))

    def test_spellings_of_one_server(self):
        for text in SERVER, SERVER.upper(), 'A1B2C3D4', 'instance-0000002a':
            self.assertEqual(SERVER, self.subject(text))

    def test_shows_only_the_subjects_findings(self):
        self.assertIn('in its persistent XML', self.command('explain', HELD))
        self.assertEqual(1, self.code)
        self.assertEqual([], self.document('explain', SERVER)['findings'])
        self.assertEqual(0, self.code)

    def test_server_comes_with_its_devices(self):
        self.assertEqual({SERVER, USED, MDEV}, {
            row['subject']
            for row in self.document('explain', SERVER)['evidence']})

    def test_unknown_subject(self):
        self.assert_refused('gpu7 has no device, server or domain '
                            '0000:99:00.0', 'explain', '99:00.0')
        self.assert_refused(r'domain a\x1bb', 'explain', 'a\x1bb')

    def test_ambiguous_subject(self):
        twin = SERVER[:-1] + 'b'
        self.host['domains'][twin] = {
            'uuid': twin, 'name': 'twin', 'running': False}
        self.assert_refused(f'any of {SERVER}, {twin}', 'explain', SERVER[:8])


class Files(SnapshotCase):

    def test_version_1_loses_nothing(self):
        saved = self.path.with_name('again.json')
        self.command('audit', '--save', str(saved))
        self._assert_contains(VERSION_1, json.loads(saved.read_text()))

    def _assert_contains(self, old, new):
        if isinstance(old, dict):
            for key in old:
                self._assert_contains(old[key], new[key])
        elif isinstance(old, list):
            self.assertEqual(len(old), len(new))
            for pair in zip(old, new):
                self._assert_contains(*pair)
        else:
            self.assertEqual(old, new)

    def test_as_windows_saves_it(self):
        text = json.dumps(self.fields, indent=1).replace('\n', '\r\n')
        for encoding in 'utf-8-sig', 'utf-16':
            self.assertEqual(
                self.command('audit'),
                self.command('audit', content=text.encode(encoding)))

    def test_added_fields_are_skipped(self):
        self.fields['later'] = self.host['later'] = 1
        self.assertEqual(['pci-held'], self.codes())

    def test_bad_files(self):
        def changed(**fields):
            return json.dumps({**VERSION_1, **fields}).encode()

        for message, content in (
            ('is truncated', changed()[:-40]),
            ('is truncated', b''),
            ('not JSON', b'\x1f\x8b\x08\xff\xfe'),
            ('not JSON', b'[' * 100000),
            ('not a snapshot', b'[]'),
            ('not a snapshot', b'{"node": "gpu7", "devices": []}'),
            ('version 2 snapshot', changed(version=2)),
            ('not a whole number', changed(version='1')),
            ('$.host.domains', changed(host={'domains': []})),
            ('taken_at is not', changed(taken_at=10 ** 18)),
            ('larger than 16 MiB', changed() + b' ' * (16 << 20)),
        ):
            with self.subTest(message):
                self.assert_refused(message, 'audit', content=content)

    def test_unwritable_target(self):
        self.assert_refused('snapshot.json/x: Not a directory',
                            'audit', '--save', str(self.path / 'x'))


class Process(SnapshotCase):

    def imports(self, *argv):
        done = subprocess.run(
            [sys.executable, '-X', 'importtime', '-m', 'nova_pci_guard.cli',
             *argv], capture_output=True, text=True)
        self.assertIn(done.returncode, (0, 1), done.stderr)
        return {line.rpartition('|')[2].strip().split('.')[0]
                for line in done.stderr.splitlines()}

    def test_help_imports_nothing_slow(self):
        imported = self.imports('audit', '--help')
        self.assertIn('nova_pci_guard', imported)
        self.assertEqual(set(), imported & {'nova', 'cliff', 'oslo_config'})

    def test_snapshot_is_read_without_nova(self):
        self.path.write_text(json.dumps(self.fields))
        imported = self.imports('audit', '--from', str(self.path))
        self.assertIn('cliff', imported)
        self.assertNotIn('nova', imported)

    def test_closed_pipe_is_no_traceback(self):
        self.path.write_text(json.dumps(self.fields))
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, 'w') as closed:
            done = subprocess.run(
                [sys.executable, '-m', 'nova_pci_guard.cli', 'audit',
                 '--from', self.path], stdout=closed, stderr=subprocess.PIPE)
        self.assertEqual((2, b''), (done.returncode, done.stderr))
