import os
import pathlib
import subprocess
import sys
from unittest import mock

import fixtures
import testtools

from nova_pci_guard.host import state

SAMPLES = pathlib.Path(__file__).parents[1] / 'samples'
WRITER = """
import sys
from nova_pci_guard.host import state
for number in range(20):
    with state.StateFile(sys.argv[1], 'node').edit() as stored:
        stored.owned[f'{sys.argv[2]}{number}'] = 'parent'
"""


class StateFile(testtools.TestCase):

    def setUp(self):
        super().setUp()
        self.home = self.useFixture(fixtures.TempDir()).path
        self.file = state.StateFile(self.home, 'node')
        self.path = pathlib.Path(self.file.path)
        self.path.parent.mkdir()

    def record(self, uuid):
        with self.file.edit() as stored:
            stored.owned[uuid] = 'parent'

    def test_version_1_opens_whole(self):
        self.path.write_bytes((SAMPLES / 'state-1.json').read_bytes())
        self.assertEqual(state.State(
            {'aaaaaaaa-0000-4000-8000-000000000001': 'pci_0000_3b_00_4'},
            {'aaaaaaaa-0000-4000-8000-000000000001':
             'bbbbbbbb-0000-4000-8000-000000000002'},
            {'0000:af:00.0': 'Xid 79'}), self.file.read())

    def test_damaged_or_newer_file_is_named_and_never_overwritten(self):
        for content, cause in {
            b'': 'Expecting value',
            b'[]': 'no version',
            b'{"\xff"}': 'codec',
            b'{"version": 2}': 'version 2',
            b'{"version": 1, "owned": {"a": 1}}': '"owned"',
        }.items():
            self.path.write_bytes(content)
            error = self.assertRaises(state.StateError, self.record, 'a')
            self.assertIn(cause, str(error))
            self.assertIn(self.file.path, str(error))
            self.assertEqual(content, self.path.read_bytes())

    def test_failed_write_leaves_the_old_file(self):
        self.record('a')
        with mock.patch('os.fsync', side_effect=OSError(28, 'No space left')):
            error = self.assertRaises(state.StateError, self.record, 'b')
        self.assertIn('No space left', str(error))
        self.assertEqual(['a'], list(self.file.read().owned))
        self.assertEqual(['node.json', 'node.json.lock'],
                         sorted(os.listdir(self.path.parent)))

    def test_two_processes_lose_no_write(self):
        for writer in [
            subprocess.Popen([sys.executable, '-c', WRITER, self.home, name])
            for name in 'ab'
        ]:
            self.assertEqual(0, writer.wait())
        self.assertEqual(40, len(self.file.read().owned))

    @testtools.skipUnless(os.geteuid() == 0, 'needs root')
    def test_root_leaves_everything_to_the_owner_of_state_path(self):
        os.chown(self.home, 4321, 4321)
        self.record('a')
        self.assertEqual({4321}, {
            path.stat().st_uid for path in pathlib.Path(self.home).rglob('*')})
