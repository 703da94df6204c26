"""How a command ends."""

from __future__ import annotations

import re

CLEAN, FINDINGS, UNKNOWN = 0, 1, 2
# By exit code.
STATUS = ('clean', 'findings', 'unknown')

_URL_CREDENTIALS = re.compile(r'(?<=://)\S*@')


class CommandError(Exception):
    """Shown as one line, with no traceback."""


def cause(exc: BaseException) -> str:
    """The first line of an error: a remote one goes on with a traceback."""
    text = str(exc).strip().partition('\n')[0]
    if not isinstance(exc, CommandError):
        text = f'{type(exc).__name__}: {text}' if text else type(exc).__name__
    return without_credentials(text)


def without_credentials(text: str) -> str:
    """Errors quote URLs and requests, and people paste errors in public."""
    from oslo_utils import strutils

    return str(strutils.mask_password(_URL_CREDENTIALS.sub('***@', text)))
