"""The command as a process of its own, on real files and with no cloud."""

import json
import os
import pathlib
import pwd
import shutil
import socket
import subprocess
import sys
import tempfile
import unittest

from nova_pci_guard.host import state

GUARDED = """
[DEFAULT]
config_source = pci_guard
compute_driver = pci_guard.LibvirtDriver
[pci_guard]
driver = nova_pci_guard
"""
ALL = 'available_filters = nova.scheduler.filters.all_filters\n'
OURS = 'available_filters = nova_pci_guard.scheduler.PciGuardFilter\n'
ENABLED = ('[filter_scheduler]\n'
           'enabled_filters = ComputeFilter,PciGuardFilter\n')
needs_root = unittest.skipUnless(os.geteuid() == 0, 'it needs root')


class ProcessCase(unittest.TestCase):

    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = pathlib.Path(directory.name)
        self.directory.chmod(0o755)
        self.state_path = self.directory / 'state'
        self.state_path.mkdir()
        self.state_path.chmod(0o777)


class Configured(ProcessCase):

    def setUp(self):
        super().setUp()
        # It takes connections, and never answers.
        silent = socket.create_server(('127.0.0.1', 0))
        self.addCleanup(silent.close)
        self.base = (
            f'[DEFAULT]\nstate_path = {self.state_path}\ntransport_url = '
            f'rabbit://nova:s3cret@127.0.0.1:{silent.getsockname()[1]}/\n'
            f'[libvirt]\nconnection_uri = '
            f'qemu+unix:///system?socket={self.directory}/absent\n')

    def command(self, *argv, files=(), timeout='0.5'):
        options = []
        for index, text in enumerate([self.base, *files]):
            path = self.directory / f'{index}.conf'
            path.write_text(text)
            options += ['--config-file', str(path)]
        return subprocess.run(
            [sys.executable, '-m', 'nova_pci_guard.cli', *options, *argv,
             '--timeout', timeout],
            capture_output=True, text=True, timeout=120)

    def check(self, *argv, files):
        """Sets the exit code; returns the details of what did not pass."""
        done = self.command('check', '-f', 'json', *argv, files=files)
        self.assertEqual('', done.stderr)
        self.code = done.returncode
        return {row['check']: row['details']
                for row in json.loads(done.stdout)['checks']
                if row['result'] != 'Success'}


class Errors(Configured):

    def assert_one_line(self, message, done):
        self.assertEqual((2, ''), (done.returncode, done.stdout))
        line, = done.stderr.splitlines()
        self.assertIn(message, line)
        self.assertNotIn('s3cret', line)

    def test_silent_message_queue_does_not_hang_the_command(self):
        self.assert_one_line('the conductor did not answer within 0.5 s',
                             self.command('audit'))

    def test_missing_config_file(self):
        self.assert_one_line('absent.conf', self.command(
            'audit', '--config-file', str(self.directory / 'absent.conf')))

    def test_fleet_on_a_compute(self):
        self.assert_one_line('run this on a controller', self.command('fleet'))

    def test_quarantine_without_a_reason(self):
        self.assert_one_line('--reason', self.command('quarantine', '3b:00.0'))


class Fleet(Configured):

    def manage(self, *argv):
        subprocess.run(
            [pathlib.Path(sys.executable).with_name('nova-manage'),
             '--config-file', self.directory / 'manage.conf', *argv],
            check=True, capture_output=True)

    def test_reads_the_databases_that_the_files_name(self):
        databases = (
            f'[api_database]\nconnection = sqlite:///{self.directory}/api\n'
            f'[database]\nconnection = sqlite:///{self.directory}/absent/c\n'
            f'max_retries = 1\nretry_interval = 0\n')
        (self.directory / 'manage.conf').write_text(self.base + databases)
        self.manage('api_db', 'sync')
        self.manage('cell_v2', 'create_cell', '--name', 'east')
        done = self.command('fleet', '-f', 'json', files=[databases],
                            timeout='30')
        self.assertEqual((2, ''), (done.returncode, done.stderr))
        cell, = json.loads(done.stdout)['hosts']
        self.assertEqual(('east', 'cell-down'), (cell['cell'], cell['status']))
        self.assertIn('unable to open database file', cell['error'])


class CheckCompute(Configured):

    def test_right_files_but_no_word_from_the_service(self):
        problems = self.check(files=[GUARDED])
        self.assertEqual((1, ['Running guard']), (self.code, list(problems)))
        self.assertIn('Could not tell', problems['Running guard'])

    def test_later_file_sets_the_stock_driver_again(self):
        later = self.directory / 'conf.d' / 'nova-compute.conf'
        later.parent.mkdir()
        later.write_text('[DEFAULT]\ncompute_driver = libvirt.LibvirtDriver\n')
        problems = self.check('--config-dir', later.parent, files=[GUARDED])
        self.assertEqual(2, self.code)
        self.assertIn(f'(from {later})', problems['Compute driver'])

    def test_names_each_remedy(self):
        self.state_path.rmdir()
        problems = self.check(files=[
            GUARDED.replace('config_source = pci_guard', '')
            + 'mode = enforcing\n'])
        self.assertIn('config_source', problems['Config source'])
        self.assertIn('enforcing', problems['Options'])
        self.assertIn('Create it', problems['State path'])

    def test_unwritable_state_path_and_no_mdevctl(self):
        self.state_path.chmod(0o555)
        if os.geteuid() == 0:
            os.chown(self.state_path, pwd.getpwnam('nobody').pw_uid, -1)
        problems = self.check(
            files=[GUARDED, '[devices]\nenabled_mdev_types = nvidia-11\n'])
        self.assertIn(f'cannot write {self.state_path}',
                      problems['State path'])
        installed = shutil.which('mdevctl') or shutil.which(
            'mdevctl', path='/usr/sbin:/sbin')
        self.assertEqual(not installed, 'mdevctl' in problems)


class CheckScheduler(Configured):

    def test_right(self):
        self.assertEqual({}, self.check(files=[ENABLED + ALL + OURS]))
        self.assertEqual(0, self.code)

    def test_not_enabled(self):
        self.assertEqual(['Filter enabled'], list(self.check(files=[])))
        self.assertEqual(2, self.code)

    def test_enabled_but_not_available(self):
        details = self.check(files=[ENABLED])['Filters available']
        self.assertIn(OURS.strip(), details)
        self.assertNotIn('all_filters', details)

    def test_all_filters_dropped(self):
        details = self.check(files=[ENABLED + OURS])['Filters available']
        self.assertIn('not available: ComputeFilter.', details)
        self.assertIn(ALL.strip(), details)


class QuarantineWrites(ProcessCase):
    """Each writer is a process that edits as the command does."""

    WRITER = """
import os, sys
from nova_pci_guard.cli import account, quarantine
from nova_pci_guard.host import state
path, name, count = sys.argv[1:]
account.NOVA = 'nobody'
os.umask(0o077)
for number in range(int(count)):
    with quarantine.editing(state.StateFile(path, 'h1'), path) as stored:
        stored.quarantine[f'{name}{number}'] = 'suspect'
"""

    def write(self, names, count):
        writers = [
            subprocess.Popen([sys.executable, '-c', self.WRITER,
                              self.state_path, name, str(count)])
            for name in names]
        self.assertEqual({0}, {writer.wait() for writer in writers})

    def test_writers_at_once_lose_nothing(self):
        self.write('abc', 30)
        stored = state.StateFile(str(self.state_path), 'h1').read()
        self.assertEqual(90, len(stored.quarantine))

    def assert_all_handed_over(self):
        self.write('a', 1)
        self.assertEqual(
            dict.fromkeys(['pci_guard', 'h1.json', 'h1.json.lock'], 'nobody'),
            {path.name: path.owner() for path in self.state_path.rglob('*')})

    @needs_root
    def test_root_leaves_its_files_to_the_owner_of_state_path(self):
        os.chown(self.state_path, pwd.getpwnam('nobody').pw_uid, -1)
        self.assert_all_handed_over()

    @needs_root
    def test_root_owns_state_path_and_nova_writes_through_its_group(self):
        os.chown(self.state_path, 0, pwd.getpwnam('nobody').pw_gid)
        self.state_path.chmod(0o770)
        self.assert_all_handed_over()
