"""nova-compute on the emulated host, run as the nova user."""

import re

from tests.rig import paths
from tests.rig.host import Host
from tests.rig.progress import Failure
from tests.rig.progress import say
from tests.rig.progress import wait_for

AS_NOVA = 'setpriv --reuid=nova --regid=nova --init-groups --reset-env'

# The controller's address on QEMU's restricted network.
_CONTROLLER = '10.0.2.100'
_PID = '$(cat /run/nova-compute.pid)'


class Compute:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._log = paths.LOGS / 'nova-compute.log'
        self._log_start = 0
        # None while nova-compute is not running.
        self.guarded: bool | None = None

    def install(self) -> None:
        self._host.run(
            'python3 -m installer /share/*.whl; cp -r /usr/local/etc/nova /etc'
        )

    def start(self, guarded: bool = True) -> None:
        """Start it, and wait for its first audit."""
        self.kill()
        say(f'    starting {"guarded" if guarded else "stock"} nova-compute')
        files = ('compute', 'guard') if guarded else ('compute',)
        (paths.SHARE / 'nova.conf').write_text(
            paths.nova_conf(_CONTROLLER, *files)
        )
        self._log.touch()
        self._log_start = self._log.stat().st_size
        self._host.run(
            'install -m 640 -g nova /share/nova.conf /etc/nova\n'
            f'setsid {AS_NOVA} nova-compute --config-file /etc/nova/nova.conf'
            ' >> /share/logs/nova-compute.log 2>&1 &\n'
            'echo $! > /run/nova-compute.pid'
        )
        self.guarded = guarded
        wait_for('nova-compute to start', self._is_serving, timeout=600)

    def kill(self, when: str = 'true') -> None:
        """Send SIGKILL as soon as a shell condition holds."""
        if self.guarded is not None:
            self._host.run(
                f'pid={_PID}; until {when}; do sleep 0.1; done\n'
                'kill -KILL -- -$pid'
            )
            self.guarded = None

    def log(self) -> str:
        """The log since the last start."""
        return self._log.read_bytes()[self._log_start :].decode(
            errors='replace'
        )

    def failed_spawns(self) -> int:
        return self.log().count('Instance failed to spawn')

    def require_no_guard_error(self) -> None:
        """The guard falls back to stock nova on its own errors, so a
        scenario could pass in spite of one."""
        if error := re.search(r'ERROR nova_pci_guard.*Traceback', self.log()):
            excerpt = self.log()[error.start() :][:3000]
            raise Failure(f'the guard logged an error:\n{excerpt}')

    def _is_serving(self) -> bool:
        if self._host.attempt(f'kill -0 {_PID}').status:
            self.guarded = None
            raise Failure(f'nova-compute has exited:\n{self.log()[-2000:]}')
        return 'Creating RPC server for service' in self.log()
