"""Start processes that cannot outlive the rig."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys

from tests.rig import paths
from tests.rig.progress import Failure

Argument = str | pathlib.Path

# Each process leads a PID namespace, so its descendants die with it, and it
# dies with the rig, even when that is killed.
_CONTAINED = (
    *('setpriv', '--pdeathsig=KILL'),
    *('unshare', '--pid', '--kill-child', '--mount-proc'),
)
_ENTER_TOOLS = """
    mount --bind "$1" tools/rig && mount --bind . tools/cache &&
    mount -t proc proc tools/proc &&
    exec chroot tools env -i PATH=/usr/sbin:/usr/bin LANG=C.UTF-8 \
        bash "/rig/services/$2.sh"
"""


class Process:
    """A command whose output goes to a log named after it."""

    def __init__(
        self,
        name: str,
        *command: Argument,
        cwd: pathlib.Path = paths.CACHE,
        env: dict[str, str] | None = None,
    ) -> None:
        self.name = name
        self.log = paths.LOGS / f'{name}.log'
        with self.log.open('ab') as log:
            self._log_start = log.tell()
            self._popen = subprocess.Popen(
                [*_CONTAINED, *command],
                cwd=cwd,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @classmethod
    def in_tools(cls, name: str) -> 'Process':
        """Run services/NAME.sh in the tools chroot."""
        return cls(name, 'sh', '-c', _ENTER_TOOLS, 'sh', paths.RIG, name)

    @classmethod
    def python(cls, name: str, *arguments: Argument) -> 'Process':
        """Run Python as on the controller, with the guard from its wheel."""
        return cls(
            name,
            sys.executable,
            *arguments,
            cwd=paths.CONTROLLER,
            env={'PYTHONPATH': str(paths.SITE)},
        )

    def output(self) -> str:
        return self.log.read_bytes()[self._log_start :].decode(
            errors='replace'
        )

    def require_running(self) -> None:
        if self._popen.poll() is not None:
            raise Failure(f'{self.name} has exited:\n{self._tail()}')

    def wait(self, timeout: float = 1800) -> int:
        try:
            return self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise Failure(f'{self.name} hangs:\n{self._tail()}') from None
        finally:
            self.stop()

    def finish(self, timeout: float = 1800) -> None:
        """Wait for the command to succeed."""
        if self.wait(timeout):
            raise Failure(f'{self.name} failed:\n{self._tail()}')

    def stop(self) -> None:
        if self._popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.wait()

    def _tail(self) -> str:
        return '\n'.join(self.output().splitlines()[-15:])
