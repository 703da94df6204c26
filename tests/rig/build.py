"""Build the emulated host's images, once, and the guard's wheel, each run."""

import hashlib
import importlib.metadata
import shutil
import sys

from tests.rig import paths
from tests.rig.processes import Process
from tests.rig.progress import say

IMAGE = paths.RIG / 'image'


class Step:
    """image/NAME.sh, which makes the directory NAME in the cache."""

    def __init__(self, name: str, *inputs: str) -> None:
        self.name = name
        recipe = _source('common.sh') + _source(f'{name}.sh') + ''.join(inputs)
        self.digest = hashlib.sha256(recipe.encode()).hexdigest()
        self.stamp = paths.CACHE / f'{name}.built'

    def is_current(self) -> bool:
        return self.stamp.exists() and self.stamp.read_text() == self.digest

    def start(self) -> Process:
        say(f'building {self.name}')
        self.stamp.unlink(missing_ok=True)
        shutil.rmtree(paths.CACHE / self.name, ignore_errors=True)
        script = IMAGE / f'{self.name}.sh'
        return Process(f'build-{self.name}', 'bash', script, paths.VENV)


def _source(name: str) -> str:
    return (IMAGE / name).read_text()


def _together(*steps: Step) -> None:
    running = {step: step.start() for step in steps if not step.is_current()}
    try:
        for step, process in running.items():
            process.finish()
            step.stamp.write_text(step.digest)
    finally:
        for process in running.values():
            process.stop()


def images() -> None:
    installed = sorted(
        f'{package.name}=={package.version}'
        for package in importlib.metadata.distributions()
        if package.name != 'nova-pci-guard'
    )
    tools, root = Step('tools'), Step('root')
    modules = Step('modules', tools.digest, _source('mgpu.c'))
    _together(tools, root)
    _together(modules, Step('nova', *installed))
    _together(
        Step('disk', root.digest, modules.digest, _source('initramfs.sh'))
    )


def wheel() -> None:
    """Leave the wheel in the share, and install it for the controller."""
    say('building the wheel')
    # From a copy: setuptools would pack whatever an old build/ still holds.
    source = paths.RUN / 'source'
    shutil.copytree(
        paths.CHECKOUT,
        source,
        ignore=shutil.ignore_patterns('.*', 'build', '*.egg-info'),
    )
    pip = (sys.executable, '-m', 'pip')
    Process(
        'wheel', *pip, 'wheel', '--no-deps', '--wheel-dir', paths.SHARE, source
    ).finish()
    (built,) = paths.SHARE.glob('*.whl')
    Process(
        'wheel', *pip, 'install', '--no-deps', '--target', paths.SITE, built
    ).finish()
