"""The report that a compute publishes in its stats, for the scheduler.

Flavors can match stats and debug logs print them, so it names no server and
no domain. Fields may be added within a version; readers skip unknown ones.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any
from typing import Mapping
from typing import Sequence

KEY = 'pci_guard'
VERSION = 1
# The stats column holds 64 KiB, shared with a counter for each project.
MAX_BYTES = 8192


class UnreadableReport(ValueError):
    """``cause`` is "garbled" or "newer"."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


@dataclasses.dataclass
class Report:
    guard: str
    mode: str
    # Unix time of the last periodic audit.
    at: int
    degraded: bool
    # Code -> count.
    findings: Mapping[str, int]
    # The resource classes under which the host offers mdevs.
    vgpu_classes: Sequence[str]
    withheld_count: int
    # These two are cut short where they would not fit.
    withheld: Sequence[str]
    ceilings: Mapping[str, int]

    def encode(self) -> str:
        fields = dict(vars(self), version=VERSION)
        withheld, ceilings = list(self.withheld), sorted(self.ceilings.items())
        while True:
            fields.update(withheld=withheld, ceilings=dict(ceilings))
            text = json.dumps(fields, separators=(',', ':'), sort_keys=True)
            if len(text) <= MAX_BYTES or not (withheld or ceilings):
                return text
            # The list only informs; the ceilings steer the scheduler.
            if withheld:
                withheld = withheld[:len(withheld) // 2]
            else:
                ceilings = ceilings[:len(ceilings) * 3 // 4]


def decode(text: object) -> Report:
    try:
        if not isinstance(text, str) or len(text) > MAX_BYTES:
            raise TypeError
        fields = json.loads(text)
        version = _typed(fields['version'], int)
        if version == VERSION:
            return Report(
                _typed(fields['guard'], str),
                _typed(fields['mode'], str),
                _typed(fields['at'], int),
                _typed(fields['degraded'], bool),
                _counts(fields['findings']),
                _names(fields['vgpu_classes']),
                _typed(fields['withheld_count'], int),
                _names(fields['withheld']),
                _counts(fields['ceilings']),
            )
    except (KeyError, TypeError, ValueError, RecursionError):
        raise UnreadableReport('garbled') from None
    raise UnreadableReport('newer' if version > VERSION else 'garbled')


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _names(value: Any) -> Any:
    for name in _typed(value, list):
        _typed(name, str)
    return value


def _counts(value: Any) -> Any:
    for count in _typed(value, dict).values():
        _typed(count, int)
    return value
