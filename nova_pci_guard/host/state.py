"""The state file: what the guard must remember across restarts."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import tempfile
from typing import Iterator

from oslo_concurrency import lockutils

VERSION = 1


class StateError(Exception):
    pass


@dataclasses.dataclass
class State:
    # mdev -> parent, for those that the guard created. Written before the
    # mdev is made, so that a crash cannot leave one unrecorded.
    owned: dict[str, str] = dataclasses.field(default_factory=dict)
    # mdev -> server, for live migrations that are on their way here.
    incoming: dict[str, str] = dataclasses.field(default_factory=dict)
    # PCI address or parent -> the operator's reason.
    quarantine: dict[str, str] = dataclasses.field(default_factory=dict)


class StateFile:
    """Shared by nova-compute and the command, which may run as root."""

    def __init__(self, state_path: str, node: str) -> None:
        self._state_path = state_path
        self._directory = os.path.join(state_path, 'pci_guard')
        self.path = os.path.join(self._directory, f'{node}.json')

    def read(self) -> State:
        try:
            with open(self.path, 'rb') as stream:
                return _decode(json.load(stream))
        except FileNotFoundError:
            return State()
        except OSError as exc:
            raise StateError(
                f'cannot read {self.path}: {exc.strerror}') from exc
        except (ValueError, RecursionError) as exc:
            raise StateError(
                f'cannot use {self.path}: {exc}. Restore it, or move it '
                f'aside to forget its mdevs and quarantines') from exc

    @contextlib.contextmanager
    def edit(self) -> Iterator[State]:
        """Read, change and replace the file. A damaged one is left alone."""
        lock = f'{self.path}.lock'
        try:
            os.makedirs(self._directory, exist_ok=True)
            self._hand_to_nova(self._directory)
            os.close(os.open(lock, os.O_CREAT | os.O_NOFOLLOW, 0o644))
            self._hand_to_nova(lock)
            with lockutils.lock(os.path.basename(lock), external=True,
                                lock_path=self._directory, do_log=False):
                state = self.read()
                before = dataclasses.asdict(state)
                yield state
                if dataclasses.asdict(state) != before:
                    self._write(state)
        except OSError as exc:
            raise StateError(
                f'cannot write {self.path}: {exc.strerror}') from exc

    def _write(self, state: State) -> None:
        fd, temporary = tempfile.mkstemp(dir=self._directory, suffix='.tmp')
        try:
            with open(fd, 'w', encoding='utf-8') as stream:
                json.dump({'version': VERSION, **dataclasses.asdict(state)},
                          stream, indent=1, sort_keys=True)
                stream.flush()
                os.fchmod(fd, 0o644)
                os.fsync(fd)
            self._hand_to_nova(temporary)
            os.replace(temporary, self.path)
        except BaseException:
            os.unlink(temporary)
            raise
        directory = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)

    def _hand_to_nova(self, path: str) -> None:
        if os.geteuid() == 0:
            owner = os.stat(self._state_path)
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _decode(data: object) -> State:
    if not isinstance(data, dict) or type(data.get('version')) is not int:
        raise ValueError('it has no version')
    if data['version'] != VERSION:
        raise ValueError(f'it has version {data["version"]}, and this '
                         f'release reads version {VERSION}')
    parts = {}
    for field in dataclasses.fields(State):
        part = data.get(field.name)
        if not isinstance(part, dict) or not all(
                isinstance(value, str) for value in part.values()):
            raise ValueError(f'its "{field.name}" is not a map of strings')
        parts[field.name] = part
    return State(**parts)
