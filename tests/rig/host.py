"""The emulated host: its power switch, and a root shell."""

import contextlib
import dataclasses
import json
import socket

from tests.rig import paths
from tests.rig.processes import Process
from tests.rig.progress import Failure
from tests.rig.progress import wait_for


@dataclasses.dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str


class Host:
    def __init__(self) -> None:
        self._qemu: Process | None = None

    def power_on(self) -> None:
        self._qemu = Process.in_tools('qemu')

    def wait_until_up(self) -> None:
        def is_up() -> bool:
            if self._qemu is None:
                raise Failure('the emulated host is off')
            self._qemu.require_running()
            return 'rig: ready' in self._qemu.output()

        wait_for('the emulated host to boot', is_up)

    def power_cycle(self) -> None:
        """Cut the power, with the disk written but nothing shut down."""
        self.run('sync; (sleep 1; echo o > /proc/sysrq-trigger) &')
        if self._qemu:
            self._qemu.finish(timeout=120)
        self.power_on()
        self.wait_until_up()

    def stop(self) -> None:
        if self._qemu:
            self._qemu.stop()

    def run(self, command: str) -> str:
        """Return the output of a shell command, which must succeed."""
        result = self.attempt(command)
        if result.status:
            raise Failure(f'`{command}` failed: {result}')
        return result.stdout.strip()

    def attempt(self, command: str, timeout: float = 300) -> Result:
        request = json.dumps({'command': command, 'timeout': timeout})
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(timeout + 60)
            # A socket's path is limited to about 100 bytes.
            with contextlib.chdir(paths.RUN):
                agent.connect('agent.sock')
            agent.sendall(request.encode() + b'\n')
            with agent.makefile() as replies:
                reply = replies.readline()
        if not reply:
            raise Failure(f'the emulated host died during `{command}`')
        return Result(**json.loads(reply))
