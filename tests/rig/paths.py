"""Where the rig's sources and its cache are."""

import os
import pathlib
import sys

RIG = pathlib.Path(__file__).resolve().parent
CHECKOUT = RIG.parent.parent
VENV = pathlib.Path(sys.prefix)

CACHE = pathlib.Path(
    os.environ.get('RIG_CACHE') or '/var/cache/nova-pci-guard-rig'
).resolve()
# One run's state. The next run replaces it.
RUN = CACHE / 'run'
# The controller's config files and working directory.
CONTROLLER = RUN / 'controller'
# The guard, installed for the controller.
SITE = RUN / 'site'
# The emulated host sees this as /share.
SHARE = RUN / 'share'
LOGS = SHARE / 'logs'


def nova_conf(controller: str, *names: str) -> str:
    """Join etc/common.conf and the named files into one nova.conf."""
    text = '\n'.join(
        (RIG / 'etc' / f'{name}.conf').read_text()
        for name in ('common', *names)
    )
    return text.replace('CONTROLLER', controller)
