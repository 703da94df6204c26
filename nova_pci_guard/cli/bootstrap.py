"""Set nova up in this process as one of its services would."""

from __future__ import annotations

import argparse
import os
import sys
from typing import TYPE_CHECKING
from typing import Any
from typing import Sequence

from oslo_config import cfg

from nova_pci_guard import conf
from nova_pci_guard.cli import deadline
from nova_pci_guard.cli import outcome

if TYPE_CHECKING:
    from nova_pci_guard.cli import sources


def _choose_native_threads() -> None:
    """Under eventlet, one stuck libvirt call would stop the timeouts too."""
    if 'nova.monkey_patch' in sys.modules:
        return
    os.environ['OS_NOVA_DISABLE_EVENTLET_PATCHING'] = 'true'
    from nova import monkey_patch

    # Older releases decide as that module is imported.
    if hasattr(monkey_patch, 'patch'):
        monkey_patch.patch()


def _default_config(service: str) -> list[str]:
    """Going by our own name, oslo.config would miss nova-compute.conf."""
    found = [
        *(f'--config-file={path}'
          for path in cfg.find_config_files('nova', service)),
        *(f'--config-dir={path}'
          for path in cfg.find_config_dirs('nova', service)),
    ]
    if not found:
        raise outcome.CommandError(
            'found no nova.conf; name it with --config-file')
    return found


def load_config(service: str, options: Sequence[str]) -> Any:
    """:param options: the --config-file and --config-dir that were given."""
    options = options or _default_config(service)
    _choose_native_threads()
    from nova import config
    from nova import objects

    try:
        config.parse_args([service, *options], default_config_files=[],
                          configure_db=False, init_rpc=False)
    except (cfg.Error, OSError, UnicodeError) as exc:
        raise outcome.CommandError(
            f'cannot read the configuration: {exc}') from exc
    conf.register(config.CONF)
    objects.register_all()
    return config.CONF


def _init_rpc() -> None:
    """This connects to nothing yet."""
    from nova import rpc

    if rpc.TRANSPORT is None:
        rpc.init(cfg.CONF)


def use_conductor(seconds: float) -> None:
    """Have nova's objects ask the conductor, as they do on a compute."""
    from nova.conductor import rpcapi
    from nova.objects import base

    def connect() -> Any:
        _init_rpc()
        return rpcapi.ConductorAPI()

    base.NovaObject.indirection_api = deadline.Bounded(
        'the conductor', seconds, connect)


def this_compute(args: argparse.Namespace) -> sources.Compute:
    conf.validate(load_config('nova-compute', args.config))
    from nova_pci_guard.cli import sources

    use_conductor(args.timeout)
    return sources.Compute(args.timeout)


def use_databases() -> None:
    from nova.db.api import api as api_database
    from nova.db.main import api as cell_database

    if not cfg.CONF.api_database.connection:
        raise outcome.CommandError(
            '[api_database] connection is not set; run this on a controller, '
            'with the config files of nova-api or nova-scheduler')
    # Cell mappings read transport_url, an option that this registers.
    _init_rpc()
    cell_database.configure(cfg.CONF)
    api_database.configure(cfg.CONF)
