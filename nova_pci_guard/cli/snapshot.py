"""All that one audit read, and its form as a file.

The file holds evidence and no findings, so a later release can judge it anew.
Its fields are those of core.model: add to them, but renaming or removing one
needs a new VERSION. Annotations are evaluated when a file is loaded.
"""

import dataclasses
import json
from typing import Optional

from nova_pci_guard.cli import outcome
from nova_pci_guard.core import model

FORMAT = 'nova-pci-guard snapshot'
VERSION = 1
MAX_MIB = 16
# Beside the two values of [pci_guard] mode.
MODE_OFF, MODE_UNKNOWN = 'off', 'unknown'
_YEAR_10000 = 253402300800


@dataclasses.dataclass(frozen=True)
class Snapshot:
    # The release that took it, and the Unix time.
    taken_by: str
    taken_at: int
    node: str
    # From the report of the running guard.
    mode: str
    reported_at: Optional[int]
    # From the config files.
    policy: model.Policy
    host: model.Host
    books: model.Books

    def __post_init__(self) -> None:
        if not 0 <= self.taken_at < _YEAR_10000:
            raise ValueError('taken_at is not a Unix time')

    @property
    def errors(self) -> 'dict[str, str]':
        return {**self.host.errors, **self.books.errors}


def save(taken: Snapshot, path: str) -> None:
    text = json.dumps(
        {'format': FORMAT, 'version': VERSION, **dataclasses.asdict(taken)},
        indent=1, default=sorted) + '\n'
    _check_size(len(text), 'the snapshot')
    try:
        with open(path, 'w', encoding='ascii') as stream:
            stream.write(text)
    except OSError as exc:
        raise outcome.CommandError(
            f'cannot write {path}: {exc.strerror}') from exc


def load(path: str) -> Snapshot:
    import msgspec

    try:
        with open(path, 'rb') as stream:
            content = stream.read((MAX_MIB << 20) + 1)
    except OSError as exc:
        raise outcome.CommandError(
            f'cannot read {path}: {exc.strerror}') from exc
    _check_size(len(content), path)
    try:
        # Given bytes, json sees to byte order marks and UTF-16.
        fields = json.loads(content)
    except (ValueError, RecursionError) as exc:
        raise outcome.CommandError(
            f'{path} is truncated, or is not JSON: {exc}') from exc
    _check_version(fields, path)
    try:
        return msgspec.convert(fields, Snapshot)
    except msgspec.ValidationError as exc:
        raise outcome.CommandError(f'{path} is damaged: {exc}') from exc


def _check_size(size: int, name: str) -> None:
    if size > MAX_MIB << 20:
        raise outcome.CommandError(
            f'{name} is larger than {MAX_MIB} MiB, the limit for a snapshot')


def _check_version(fields: object, path: str) -> None:
    if not isinstance(fields, dict) or fields.get('format') != FORMAT:
        raise outcome.CommandError(
            f'{path} is not a snapshot; take one with audit --save')
    version = fields.get('version')
    if type(version) is not int or version < 1:
        raise outcome.CommandError(
            f'{path} is damaged: its version is not a whole number above 0')
    if version > VERSION:
        raise outcome.CommandError(
            f'{path} is a version {version} snapshot, and this release reads '
            f'version {VERSION}; upgrade nova-pci-guard')
