"""The guard's own error never fails a nova operation."""

from __future__ import annotations

import contextlib
from typing import Iterator

from oslo_log import log as logging

LOG = logging.getLogger(__name__)


class Errors:

    def __init__(self) -> None:
        self.total = 0

    @contextlib.contextmanager
    def contained(self, job: str) -> Iterator[None]:
        """Log and count a failure; the caller goes on as stock nova would."""
        try:
            yield
        except Exception:
            self.total += 1
            LOG.exception('The guard failed to %s, and goes on without.', job)
