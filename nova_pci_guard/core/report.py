"""The report that a compute publishes in its stats, for the scheduler.

Flavors can match stats and debug logs print them, so it names no server and
no domain. Fields may be added within a version; readers skip unknown ones.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Mapping
from typing import Sequence

import msgspec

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


@dataclasses.dataclass
class _Versioned:
    version: int


# The scheduler decodes one for each host in each request.
_decode_version = msgspec.json.Decoder(_Versioned).decode
_decode_report = msgspec.json.Decoder(Report).decode


def decode(text: object) -> Report:
    version = 0
    if isinstance(text, str) and len(text) <= MAX_BYTES:
        try:
            version = _decode_version(text).version
            if version == VERSION:
                found: Report = _decode_report(text)
                return found
        except (msgspec.DecodeError, ValueError, RecursionError):
            pass
    raise UnreadableReport('newer' if version > VERSION else 'garbled')
