"""Say what is going on, wait for it, and check it."""

from collections.abc import Callable
import time
from typing import TypeVar

T = TypeVar('T')

_STARTED = time.monotonic()


class Failure(Exception):
    """The rig, or the product, did not do what was expected."""


def say(message: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _STARTED), 60)
    print(f'[{minutes:2}:{seconds:02}] {message}', flush=True)


def wait_for(
    what: str, probe: Callable[[], T | None], timeout: float = 300
) -> T:
    """Poll until the probe returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise Failure(f'waited {timeout:.0f} s in vain for {what}')
        time.sleep(2)
    return result


def check(claim: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise Failure(f'{claim}: expected {expected!r}, got {actual!r}')
    say(f'    ok: {claim}')


def eventually(
    claim: str, probe: Callable[[], object], expected: object
) -> None:
    """Like check, for what takes an audit or two."""
    try:
        wait_for(claim, lambda: probe() == expected)
    except Failure:
        check(claim, probe(), expected)
    else:
        say(f'    ok: {claim}')
