"""The entry point that lets nova find our driver.

Nova imports drivers from nova.virt alone, and has no entry point for them.
An oslo.config source is the one plugin that it loads early enough to extend
that package's path. oslo.config imports every installed source, used or not,
so importing this module must do nothing.
"""

from __future__ import annotations

import os
from typing import Any

from oslo_config import cfg
from oslo_config import sources

_DRIVER_DIRECTORY = os.path.join(os.path.dirname(__file__), '_virt')


class DriverPathSource(sources.ConfigurationSourceDriver):
    """Makes pci_guard.LibvirtDriver importable. It supplies no values."""

    def open_source_from_opt_group(
        self, conf: cfg.ConfigOpts, group_name: str
    ) -> Any:
        import nova.virt

        if _DRIVER_DIRECTORY not in nova.virt.__path__:
            nova.virt.__path__.append(_DRIVER_DIRECTORY)
        return None

    def list_options_for_discovery(self) -> list[cfg.Opt]:
        return []
