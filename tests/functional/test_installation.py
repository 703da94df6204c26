"""Each way to install the package, loaded as nova-compute loads it."""

import glob
import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import textwrap

import fixtures
import testtools

CHECKOUT = pathlib.Path(__file__).parents[2]
NOVA_CONF = """\
[DEFAULT]
config_source = pci_guard
compute_driver = pci_guard.LibvirtDriver
[pci_guard]
driver = nova_pci_guard
"""
# nova.cmd.compute's steps, up to a constructed driver.
LOAD = textwrap.dedent("""
    import nova.cmd.compute
    import sys
    from unittest import mock
    from nova import config, objects
    from nova.virt import driver
    sys.modules['libvirt'] = mock.MagicMock()
    config.parse_args(['nova-compute', '--config-file', 'nova.conf'])
    objects.register_all()
    loaded = driver.load_compute_driver(None)
    print(sys.modules[type(loaded).__module__].__file__)
""")


class Installation(testtools.TestCase):
    """Nova lives in another directory, as with devstack or distro packages."""

    def setUp(self):
        super().setUp()
        self.home = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.source = self.home / 'source'
        self.source.mkdir()
        for name in 'setup.cfg', 'pyproject.toml', 'README.rst', 'LICENSE':
            shutil.copy(CHECKOUT / name, self.source)
        shutil.copytree(CHECKOUT / 'nova_pci_guard',
                        self.source / 'nova_pci_guard',
                        ignore=shutil.ignore_patterns('__pycache__'))
        self.venv = self.home / 'venv'
        self.run_in_home(sys.executable, '-m', 'venv', self.venv)
        self.site, = self.venv.glob('lib/*/site-packages')
        self._lend_nova()
        (self.home / 'nova.conf').write_text(NOVA_CONF)

    def _lend_nova(self):
        """Everything of this environment but the guard itself."""
        lent = self.home / 'lent'
        lent.mkdir()
        for path in pathlib.Path(sysconfig.get_path('purelib')).iterdir():
            if 'nova_pci_guard' not in path.name:
                (lent / path.name).symlink_to(path)
        for older in self.site.glob('setuptools*'):
            shutil.rmtree(older)
        (self.site / 'lent.pth').write_text(f'{lent}\n')

    def run_in_home(self, *command, check=True, cwd=None):
        environment = {name: value for name, value in os.environ.items()
                       if name != 'PYTHONPATH'}
        done = subprocess.run(
            list(map(str, command)), cwd=cwd or self.home, env=environment,
            text=True, capture_output=True)
        if check:
            self.assertEqual(0, done.returncode, done.stdout + done.stderr)
        return done

    def python(self, *args, **kwargs):
        return self.run_in_home(self.venv / 'bin/python', *args, **kwargs)

    def build(self, kind):
        self.python('-c', f'from setuptools import build_meta; '
                    f'build_meta.build_{kind}("../dist")', cwd=self.source)
        built, = glob.glob(str(self.home / 'dist/*'))
        return built

    def install_and_load(self, *what, into=None):
        # With no index, pip fails unless the deployed nova will do.
        self.python('-m', 'pip', 'install', '--no-index',
                    '--no-build-isolation', *what)
        self.assertEqual([], list(self.site.glob('nova')))
        self.assertIn(str(into or self.site), self.python('-c', LOAD).stdout)
        self.run_in_home(self.venv / 'bin/nova-pci-guard', '--help')

    def test_wheel(self):
        self.install_and_load(self.build('wheel'))

        sample = self.python('-m', 'oslo_config.generator',
                             '--namespace', 'nova_pci_guard').stdout
        self.assertIn('#mdev_idle_seconds = 300', sample)

        for line in 'mode = enforcing', 'ignore = pci-held,pci-hold':
            (self.home / 'nova.conf').write_text(NOVA_CONF + line)
            refused = self.python('-c', LOAD, check=False)
            self.assertNotEqual(0, refused.returncode)
            self.assertIn(f'option {line.split()[0]} ', refused.stderr)

        self.python('-m', 'pip', 'uninstall', '-y', 'nova-pci-guard')
        self.assertEqual([], list(self.venv.rglob('*pci?guard*')))
        (self.home / 'nova.conf').write_text(
            '[DEFAULT]\ncompute_driver = libvirt.LibvirtDriver\n')
        self.assertIn('nova/virt/libvirt', self.python('-c', LOAD).stdout)

    def test_sdist(self):
        self.install_and_load(self.build('sdist'))

    def test_git_url(self):
        git = ['git', '-c', 'user.name=test', '-c', 'user.email=test@invalid']
        for command in ['init'], ['add', '.'], ['commit', '-m', 'Test']:
            self.run_in_home(*git, *command, cwd=self.source)
        self.install_and_load(f'git+file://{self.source}')

    def test_editable(self):
        self.install_and_load('-e', self.source, into=self.source)
