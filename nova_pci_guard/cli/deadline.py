"""Give up on a source that does not answer.

The clients' own timeouts do not cover this: oslo.messaging and oslo.db
reconnect for minutes or for ever, and libvirt has none.
"""

from __future__ import annotations

from concurrent import futures
import functools
import threading
from typing import Any
from typing import Callable
from typing import TypeVar

from nova_pci_guard.cli import outcome

T = TypeVar('T')


class NoAnswer(outcome.CommandError):
    def __init__(self, source: str, seconds: float) -> None:
        super().__init__(f'{source} did not answer within {seconds:g} s')


def start(job: Callable[[], T]) -> futures.Future[T]:
    """In a daemon thread: an executor would wait for a stuck one at exit."""
    future: futures.Future[T] = futures.Future()

    def work() -> None:
        try:
            future.set_result(job())
        except Exception as exc:
            future.set_exception(exc)

    threading.Thread(target=work, daemon=True).start()
    return future


def within(seconds: float, source: str, job: Callable[[], T]) -> T:
    future = start(job)
    if not futures.wait([future], seconds).done:
        raise NoAnswer(source, seconds)
    return future.result()


class Bounded:
    """Stands in for a client: connects on first use, and times each call.

    Once the source has let one call time out, the rest fail at once.
    """

    def __init__(
        self, source: str, seconds: float, connect: Callable[[], Any]
    ) -> None:
        self._source, self._seconds = source, seconds
        self._client = functools.lru_cache(maxsize=None)(connect)
        self._silence: NoAnswer | None = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._silence:
                raise self._silence
            try:
                return within(
                    self._seconds, self._source,
                    lambda: getattr(self._client(), method)(*args, **kwargs))
            except NoAnswer as exc:
                self._silence = exc
                raise
        return call
