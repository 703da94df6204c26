"""The check command: is the guard really on?

As with oslo.upgradecheck, each check gives a Result that names its remedy,
and the worst code is the exit code.
"""

from __future__ import annotations

import argparse
import importlib
import os
import shutil
from typing import Any
from typing import Callable
from typing import Iterator

from oslo_config import cfg
from oslo_upgradecheck import upgradecheck
from oslo_utils import timeutils

from nova_pci_guard import conf
from nova_pci_guard.cli import account
from nova_pci_guard.cli import bootstrap
from nova_pci_guard.cli import fleet
from nova_pci_guard.cli import outcome
from nova_pci_guard.cli import output
from nova_pci_guard.host import state

CONF = cfg.CONF
Code = upgradecheck.Code
Result = upgradecheck.Result

COLUMNS = ('check', 'result', 'details')
DRIVER = 'pci_guard.LibvirtDriver'
FILTER = 'PciGuardFilter'
FILTER_PATH = f'nova_pci_guard.scheduler.{FILTER}'
ALL_FILTERS = 'nova.scheduler.filters.all_filters'
_COLOURS = {'Success': output.GREEN, 'Warning': output.YELLOW,
            'Failure': output.RED}


def run(args: argparse.Namespace) -> int:
    bootstrap.load_config(f'nova-{args.role or "compute"}', args.config)
    results = {name: _attempt(check) for name, check in _checks(args)}
    rows = [{'check': name, 'result': result.code.name.capitalize(),
             'details': result.details} for name, result in results.items()]
    if output.for_people(args):
        output.table(rows, COLUMNS, _COLOURS)
    else:
        output.for_programs(args, {'checks': rows}, rows, COLUMNS)
    return int(max(result.code for result in results.values()))


def _checks(
    args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[], Any]]]:
    options = CONF.filter_scheduler
    names_filter = (FILTER in options.enabled_filters
                    or FILTER_PATH in options.available_filters)
    is_compute = bool(CONF.compute_driver or conf.GROUP in CONF.config_source)
    yield 'Options', _options
    if args.role == 'compute' or (is_compute and not args.role):
        yield 'Compute driver', _compute_driver
        yield 'Config source', _config_source
        yield 'Nova release', _nova_release
        yield 'mdevctl', _mdevctl
        yield 'State path', _state_path
        yield 'Running guard', lambda: _running_guard(args.timeout)
    if args.role == 'scheduler' or (
            (names_filter or not is_compute) and not args.role):
        yield 'Filter enabled', _filter_enabled
        yield 'Filters available', _filters_available


def _attempt(check: Callable[[], Any]) -> Any:
    try:
        return check()
    except Exception as exc:
        return Result(Code.FAILURE, outcome.cause(exc))


def _origin(option: str, group: str | None = None) -> str:
    where = CONF.get_location(option, group)
    if where and where.location is cfg.Locations.user:
        return f' (from {where.detail})'
    return ''


def _options() -> Any:
    conf.validate(CONF)
    if CONF.pci_guard.mode == 'observe':
        return Result(Code.WARNING, (
            f'mode is observe{_origin("mode", conf.GROUP)}, so the guard '
            f'prevents nothing. Set [pci_guard] mode = enforce.'))
    return Result(Code.SUCCESS)


def _compute_driver() -> Any:
    if CONF.compute_driver == DRIVER:
        return Result(Code.SUCCESS)
    return Result(Code.FAILURE, (
        f'compute_driver is {CONF.compute_driver or "not set"}'
        f'{_origin("compute_driver")}. Set compute_driver = {DRIVER} in the '
        f'last file that sets it: that one wins.'))


def _config_source() -> Any:
    """Parsing the files ran the source, so try what nova-compute will."""
    try:
        importlib.import_module('nova.virt.pci_guard')
        return Result(Code.SUCCESS)
    except ModuleNotFoundError as exc:
        if exc.name != 'nova.virt.pci_guard':
            raise
    if conf.GROUP not in CONF.config_source:
        remedy = (f'Add pci_guard to [DEFAULT] config_source'
                  f'{_origin("config_source")}.')
    else:
        remedy = ('Set [pci_guard] driver = nova_pci_guard, and install '
                  "nova-pci-guard in nova's own Python environment.")
    return Result(Code.FAILURE, f'Nova cannot find the driver. {remedy}')


def _nova_release() -> Any:
    from nova import version

    from nova_pci_guard import compat
    from nova_pci_guard.compute import driver

    try:
        driver.check_nova()
    except compat.UnsupportedNova as exc:
        return Result(Code.FAILURE, str(exc))
    return Result(Code.SUCCESS, f'nova {version.version_string()}')


def _mdevctl() -> Any:
    if not CONF.devices.enabled_mdev_types:
        return Result(Code.SUCCESS, 'No mdev types are enabled.')
    search = os.pathsep.join([*os.get_exec_path(), '/usr/sbin', '/sbin'])
    found = shutil.which('mdevctl', path=search)
    if found:
        return Result(Code.SUCCESS, found)
    # No failure: libvirt runs it, and may do so in another container.
    return Result(Code.WARNING, (
        'mdevctl is missing, and libvirt needs it to define and remove '
        'mdevs. Install the mdevctl package where libvirt runs.'))


def _state_path() -> Any:
    top = CONF.state_path
    directory = os.path.join(top, 'pci_guard')
    with account.as_nova(top):
        if not os.path.isdir(top):
            return Result(Code.FAILURE, (
                f'state_path {top} is not a directory that nova can reach. '
                f"Create it for nova's user, or correct [DEFAULT] state_path."
            ))
        used = directory if os.path.exists(directory) else top
        names = os.listdir(directory) if (
            used == directory and account.can_write(used)) else []
        locks = [os.path.join(directory, name) for name in names
                 if name.endswith('.lock')]
        for path in [used, *locks]:
            if not account.can_write(path):
                return Result(Code.FAILURE, (
                    f'User {os.geteuid()} cannot write {path}. Mount it '
                    f"writable, and chown it to nova's user."))
        try:
            for node, extension in map(os.path.splitext, names):
                if extension == '.json':
                    state.StateFile(top, node).read()
        except state.StateError as exc:
            return Result(Code.FAILURE, str(exc))
    return Result(Code.SUCCESS)


def _running_guard(seconds: float) -> Any:
    """Right files are no use to a service that started before them."""
    from nova_pci_guard.cli import sources

    bootstrap.use_conductor(seconds)
    try:
        stats = sources.Compute(seconds).record().stats or {}
    except Exception as exc:
        return Result(Code.WARNING, f'Could not tell: {outcome.cause(exc)}')
    seen = fleet.judge(
        stats, int(timeutils.utcnow_ts()), CONF.pci_guard.report_max_age)
    problem = {
        'unguarded': 'nova-compute runs without the guard. Restart it once '
                     'the checks above pass.',
        'unreadable': 'Its report cannot be read. Run the same release of '
                      'nova-pci-guard as nova-compute has, or restart that.',
        'stale': 'Its report is stale. See that nova-compute is running.',
        'degraded': 'It is degraded. Run: nova-pci-guard audit',
    }.get(seen['status'])
    if not problem and seen['mode'] != CONF.pci_guard.mode:
        problem = (f'It still runs in {seen["mode"]} mode. Restart '
                   f'nova-compute.')
    if problem:
        off = seen['status'] == 'unguarded'
        return Result(Code.FAILURE if off else Code.WARNING, problem)
    return Result(Code.SUCCESS, f'{seen["guard"]}, in {seen["mode"]} mode')


def _filter_enabled() -> Any:
    if FILTER in CONF.filter_scheduler.enabled_filters:
        return Result(Code.SUCCESS)
    return Result(Code.FAILURE, (
        f'Add {FILTER} to [filter_scheduler] enabled_filters'
        f'{_origin("enabled_filters", "filter_scheduler")}.'))


def _filters_available() -> Any:
    from nova.scheduler import filters

    options = CONF.filter_scheduler
    handler = filters.HostFilterHandler()

    def names_in(paths: list[str]) -> set[str]:
        return {cls.__name__ for cls in handler.get_matching_classes(paths)}

    try:
        missing = set(options.enabled_filters) - names_in(
            options.available_filters)
    except (ImportError, AttributeError, ValueError) as exc:
        return Result(Code.FAILURE, (
            f'[filter_scheduler] available_filters cannot be loaded: '
            f'{outcome.cause(exc)}. Give each entry a line of its own, and '
            f'check its spelling.'))
    if not missing:
        return Result(Code.SUCCESS)
    lines = [f'"available_filters = {path}"'
             for path in (ALL_FILTERS, FILTER_PATH)
             if missing & names_in([path])]
    remedy = (f'Add {" and ".join(lines)} to [filter_scheduler].' if lines
              else 'Check their spelling in enabled_filters.')
    return Result(Code.FAILURE, (
        f'nova-scheduler will not start, since these are enabled but not '
        f'available: {", ".join(sorted(missing))}. {remedy}'))
