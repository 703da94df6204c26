"""Parse the command line, run one command, and turn errors into one line."""

from __future__ import annotations

import argparse
import importlib
import io
import logging
import os
import sys
from typing import Any
from typing import Sequence

import nova_pci_guard
from nova_pci_guard.cli import outcome
from nova_pci_guard.core import findings

PROGRAM = 'nova-pci-guard'
_MAX_TIMEOUT = 3600
_DEVICE_HELP = ('a PCI address as lspci, libvirt or nvidia-smi spells it, or '
                "an mdev parent's libvirt name")


class _KeepForOslo(argparse.Action):
    """Files and directories override each other in the order given."""

    def __call__(
        self, parser: Any, namespace: Any, value: Any, option: Any = None
    ) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest,
                [*earlier, f'{self.option_strings[0]}={value}'])


def _add_config_options(parser: argparse.ArgumentParser, dest: str) -> None:
    for option, metavar, text in (
        ('--config-file', 'PATH', "one of the service's config files; may be "
         'repeated (default: those that the service finds by itself)'),
        ('--config-dir', 'DIR', 'a directory of *.conf files'),
    ):
        parser.add_argument(option, action=_KeepForOslo, dest=dest,
                            default=[], metavar=metavar, help=text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _MAX_TIMEOUT:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f'{text!r} is not a number of seconds above 0 and up to '
        f'{_MAX_TIMEOUT}')


def _shared_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    _add_config_options(parser, 'config')
    parser.add_argument(
        '-f', '--format', choices=('table', 'json', 'yaml', 'value'),
        default='table', help='the output format (default: table)')
    parser.add_argument(
        '-c', '--column', action='append', dest='columns', default=[],
        metavar='COLUMN', help='show only this column; may be repeated')
    parser.add_argument(
        '--timeout', type=_seconds, default=30.0, metavar='SECONDS',
        help='how long to wait for a source to answer (default: 30)')
    parser.add_argument('--debug', action='store_true',
                        help="show nova's log, and tracebacks")
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description='Show who holds each passthrough device, and what is '
                    'wrong.',
        epilog='Exits with 0 when clean, 1 with findings, and 2 when it '
               'could not tell.')
    parser.add_argument('--version', action='version',
                        version=f'{PROGRAM} {nova_pci_guard.__version__}')
    _add_config_options(parser, 'leading_config')
    commands = parser.add_subparsers(
        dest='command', metavar='COMMAND', required=True)
    shared = _shared_options()

    def command(name: str, run: str, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, parents=[shared], help=text, description=text)
        added.set_defaults(run=run)
        return added

    audit = command('audit', 'audit:run',
                    "compare all accounts of this compute's devices")
    audit.add_argument('--save', metavar='FILE',
                       help='also write a snapshot, which has no credentials')

    explain = command('explain', 'explain:run',
                      'show the full evidence for one device or server')
    explain.add_argument(
        'subject', metavar='DEVICE|SERVER',
        help=f"{_DEVICE_HELP}; an mdev's or a server's UUID, or its first 8 "
             f"characters; or a domain's name")
    for reader in audit, explain:
        reader.add_argument('--from', dest='snapshot', metavar='FILE',
                            help='read a snapshot in place of this host')

    fleet = command('fleet', 'fleet:run',
                    'on a controller, list every compute, worst first')
    fleet.add_argument('--guarded-only', action='store_true',
                       help='leave out computes that do not run the guard')

    quarantine = command('quarantine', 'quarantine:add_or_list',
                         'take a device out of scheduling, or list those out')
    either = quarantine.add_mutually_exclusive_group(required=True)
    either.add_argument('device', metavar='DEVICE', nargs='?',
                        help=_DEVICE_HELP)
    either.add_argument('--list', action='store_true',
                        help='list the quarantined devices')
    quarantine.add_argument('--reason', metavar='TEXT',
                            help='why; required with a DEVICE')

    release = command('release', 'quarantine:release',
                      'put a quarantined device back into scheduling')
    release.add_argument('device', metavar='DEVICE', help=_DEVICE_HELP)

    check = command('check', 'check:run', 'check that the guard is really on')
    check.add_argument(
        '--role', choices=('compute', 'scheduler'),
        help='the service to check (default: what the config files set up)')
    return parser


def _set_up_streams(debug: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors='backslashreplace')
    # Never nova's own log set-up: as root, that could create a log file that
    # the service cannot write.
    logging.basicConfig(
        level=logging.DEBUG if debug else logging.ERROR,
        handlers=[logging.StreamHandler() if debug else logging.NullHandler()])
    logging.captureWarnings(True)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    args.config = args.leading_config + args.config
    _set_up_streams(args.debug)
    module, function = args.run.split(':')
    try:
        run = getattr(
            importlib.import_module(f'{__package__}.{module}'), function)
        code: int = run(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # As with "| head". Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print(f'{PROGRAM}: interrupted', file=sys.stderr)
    except Exception as exc:
        if args.debug:
            logging.getLogger(__name__).exception('The command failed.')
        print(f'{PROGRAM}: {findings.printable(outcome.cause(exc))}',
              file=sys.stderr)
    return outcome.UNKNOWN
