"""What the rig needs of the machine."""

import os
import platform
import shutil
import sys

from tests.rig import controller
from tests.rig import paths

# Program -> its Debian package.
_PROGRAMS = {
    'mmdebstrap': 'mmdebstrap',
    'mke2fs': 'e2fsprogs',
    'xz': 'xz-utils',
    'setpriv': 'util-linux',
    'unshare': 'util-linux',
}


def problems() -> list[str]:
    if sys.version_info[:2] != (3, 11):
        return ['The rig needs Python 3.11, which the emulated host runs.']
    found = []
    if os.geteuid() != 0:
        found.append('The rig needs root, for its chroots and namespaces.')
    release = platform.freedesktop_os_release().get('VERSION_CODENAME')
    if (release, platform.machine()) != ('bookworm', 'x86_64'):
        found.append('The rig needs Debian 12 on x86_64.')
    missing = {_PROGRAMS[name] for name in _PROGRAMS if not shutil.which(name)}
    if missing:
        found.append(f'Run: apt-get install {" ".join(sorted(missing))}')
    if not (paths.VENV / 'bin' / 'nova-compute').exists():
        found.append('Nova is not installed here. Run: tox -e rig')
    if paths.CACHE.is_relative_to(paths.CHECKOUT):
        found.append('RIG_CACHE must be outside the checkout.')
    found += (
        f'Port {port} is taken. Is another rig running?'
        for port in controller.PORTS
        if controller.is_listening(port)
    )
    return found
