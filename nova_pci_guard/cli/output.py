"""Print a command's result, through cliff's formatters."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
import textwrap
from typing import Any
from typing import List
from typing import Mapping
from typing import Sequence
import unicodedata

from cliff.formatters import json_format
from cliff.formatters import table as table_format
from cliff.formatters import value as value_format
from cliff.formatters import yaml_format

from nova_pci_guard.cli import outcome
from nova_pci_guard.core import findings

WIDTH = 100
RED, GREEN, YELLOW = 31, 32, 33
Record = Mapping[str, Any]

_CLIFF_OPTIONS = argparse.Namespace(
    max_width=0, fit_width=False, print_empty=False, noindent=False)


class Lines(List[str]):
    """A table cell with a line for each item."""


def check_columns(
    args: argparse.Namespace, columns: Sequence[str]
) -> list[str]:
    chosen = list(dict.fromkeys(name.lower() for name in args.columns))
    for name in chosen:
        if name not in columns:
            raise outcome.CommandError(
                f'there is no column {name}; choose from {", ".join(columns)}')
    return chosen


def for_people(args: argparse.Namespace) -> bool:
    return args.format == 'table' and not args.columns


def for_programs(
    args: argparse.Namespace, document: Record, rows: Sequence[Record],
    columns: Sequence[str],
) -> None:
    """JSON and YAML get the document; -f value and -c get its main list."""
    chosen = check_columns(args, columns)
    columns = chosen or columns
    if args.format == 'table':
        table(rows, columns)
    elif args.format == 'value':
        value_format.ValueFormatter().emit_list(
            columns, _cells(rows, columns), sys.stdout, _CLIFF_OPTIONS)
    else:
        formatter = (json_format.JSONFormatter() if args.format == 'json'
                     else yaml_format.YAMLFormatter())
        if chosen:
            formatter.emit_list(
                columns, [[row[name] for name in columns] for row in rows],
                sys.stdout, _CLIFF_OPTIONS)
        else:
            formatter.emit_one(list(document), list(document.values()),
                               sys.stdout, _CLIFF_OPTIONS)


def table(
    rows: Sequence[Record], columns: Sequence[str],
    colours: Mapping[str, int] | None = None,
) -> None:
    """:param colours: a cell's whole text -> its colour."""
    if not rows:
        return
    headings = [name.capitalize() for name in columns]
    drawn = io.StringIO()
    table_format.TableFormatter().emit_list(
        headings, _fitted(headings, _cells(rows, columns)), drawn,
        _CLIFF_OPTIONS)
    text = drawn.getvalue()
    # Only now, so that the escapes do not count as width.
    for word, colour in (colours or {}).items():
        text = re.sub(rf'(?<=\| ){word}(?= +\|)', _paint(word, colour), text)
    sys.stdout.write(text)


def say(text: str, indent: int = 0, colour: int | None = None) -> None:
    lines = textwrap.wrap(
        findings.printable(text), WIDTH, initial_indent=' ' * indent,
        subsequent_indent=' ' * (indent + 2), break_on_hyphens=False)
    print(_paint('\n'.join(lines), colour))


def warn(text: str) -> None:
    print(f'Warning: {findings.printable(text)}', file=sys.stderr)


def as_text(value: Any) -> str:
    if isinstance(value, Lines):
        return '\n'.join(map(findings.printable, value)) or '-'
    if isinstance(value, dict):
        value = [f'{key}={each}' for key, each in value.items()]
    if isinstance(value, list):
        value = ', '.join(value)
    return '-' if value in (None, '') else findings.printable(str(value))


def _cells(rows: Sequence[Record], columns: Sequence[str]) -> list[list[str]]:
    return [[as_text(row[name]) for name in columns] for row in rows]


def _fitted(headings: list[str], rows: list[list[str]]) -> list[list[str]]:
    """Wrap only the widest columns. cliff's own fitting would share the room
    evenly, and so break addresses and codes that could have stayed whole."""
    widths = [
        min(WIDTH, max(len(line) * _glyph_width(line)
                       for cell in column for line in cell.split('\n')))
        for column in zip(headings, *rows)]
    borders = 3 * len(headings) + 1
    for _ in range(sum(widths) + borders - WIDTH):
        widths[widths.index(max(widths))] -= 1
    return [[_wrapped(*each) for each in zip(row, widths)] for row in rows]


def _wrapped(cell: str, width: int) -> str:
    return '\n'.join(
        textwrap.fill(line, width // _glyph_width(line),
                      break_on_hyphens=False)
        for line in cell.split('\n'))


def _glyph_width(text: str) -> int:
    """The most columns that one of its characters takes on a terminal."""
    wide = not text.isascii() and any(
        unicodedata.east_asian_width(char) in 'WF' for char in text)
    return 2 if wide else 1


def _paint(text: str, colour: int | None) -> str:
    wanted = (sys.stdout.isatty() and not os.environ.get('NO_COLOR')
              and os.environ.get('TERM') != 'dumb')
    return f'\x1b[{colour}m{text}\x1b[0m' if colour and wanted else text
