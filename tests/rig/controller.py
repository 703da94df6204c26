"""Nova's control plane, run natively on loopback."""

import json
import shutil
import socket
from typing import Any

import pymysql

from tests.rig import paths
from tests.rig.processes import Process
from tests.rig.progress import wait_for

# etc/ and services/ name the same ports.
DATABASE_PORT = 23306
RABBITMQ_PORT = 25673
ERLANG_PORTS = (24369, 25674)
NOVA_PORT = 28774
PLACEMENT_PORT = 28778
PORTS = (
    DATABASE_PORT,
    RABBITMQ_PORT,
    *ERLANG_PORTS,
    NOVA_PORT,
    PLACEMENT_PORT,
)

_WEB = paths.RIG / 'services' / 'web.py'
_CONFIG = ('--config-file', 'nova.conf')


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(('127.0.0.1', port)) == 0


class Controller:
    def __init__(self) -> None:
        self._services: list[Process] = []

    def start(self) -> None:
        self._configure()
        self._services += map(Process.in_tools, ('mariadb', 'rabbitmq'))
        self._wait_for_port(DATABASE_PORT)
        self._serve('placement', PLACEMENT_PORT)
        self.manage('api_db', 'sync')
        self.manage('cell_v2', 'map_cell0')
        self.manage('cell_v2', 'create_cell', '--name', 'cell1')
        self.manage('db', 'sync')
        self._wait_for_port(RABBITMQ_PORT)
        self._wait_for_port(PLACEMENT_PORT)
        for name in ('nova-conductor', 'nova-scheduler'):
            script = paths.VENV / 'bin' / name
            self._services.append(Process.python(name, script, *_CONFIG))
        self._serve('nova', NOVA_PORT)
        self._wait_for_port(NOVA_PORT)

    def stop(self) -> None:
        while self._services:
            self._services.pop().stop()

    def manage(self, *arguments: str) -> None:
        script = paths.VENV / 'bin' / 'nova-manage'
        Process.python('nova-manage', script, *_CONFIG, *arguments).finish()

    def query(self, statement: str) -> list[tuple[Any, ...]]:
        """Read the cell's database, for what no API shows."""
        connection = pymysql.connect(
            host='127.0.0.1', port=DATABASE_PORT, user='root', database='nova'
        )
        with connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall())

    def stats(self) -> dict[str, str]:
        """What the compute last published for the scheduler."""
        rows = self.query('SELECT stats FROM compute_nodes WHERE NOT deleted')
        return json.loads(rows[0][0] or '{}') if rows else {}

    def pci_owners(self) -> dict[str, str]:
        """The server that nova's books give each taken device to."""
        return dict(
            self.query(
                'SELECT address, instance_uuid FROM pci_devices '
                "WHERE NOT deleted AND status != 'available'"
            )
        )

    def free_vfs(self) -> int:
        """How many VFs the scheduler is offered."""
        ((text,),) = self.query('SELECT pci_stats FROM compute_nodes')
        pools = json.loads(text)['nova_object.data']['objects']
        return sum(
            fields['count']
            for fields in (pool['nova_object.data'] for pool in pools)
            if fields['tags']['dev_type'] == 'type-VF'
        )

    def _configure(self) -> None:
        paths.CONTROLLER.mkdir()
        (paths.CONTROLLER / 'nova.conf').write_text(
            paths.nova_conf('127.0.0.1', 'controller')
        )
        shutil.copy(paths.RIG / 'etc' / 'placement.conf', paths.CONTROLLER)
        # There is no keystone: callers state who they are in headers.
        pipeline = (paths.VENV / 'etc/nova/api-paste.ini').read_text()
        (paths.CONTROLLER / 'api-paste.ini').write_text(
            pipeline.replace(' authtoken ', ' ')
        )

    def _serve(self, name: str, port: int) -> None:
        self._services.append(
            Process.python(f'{name}-api', _WEB, name, str(port))
        )

    def _wait_for_port(self, port: int) -> None:
        def is_up() -> bool:
            for service in self._services:
                service.require_running()
            return is_listening(port)

        wait_for(f'port {port}', is_up)
