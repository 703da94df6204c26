"""Inside the emulated host: run the commands that arrive on a serial port.

One JSON object per line, in both directions.
"""

import json
import pathlib
import subprocess
import tempfile
import time


def run(command: str, timeout: float) -> dict[str, object]:
    # Files, not pipes: a daemon that the command starts would keep those open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        status = subprocess.call(
            ['timeout', str(timeout), 'bash', '-ec', command],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
        )
        out.seek(0)
        err.seek(0)
        return {
            'status': status,
            'stdout': out.read().decode(errors='replace'),
            'stderr': err.read().decode(errors='replace'),
        }


def main() -> None:
    device = next(pathlib.Path('/dev').glob('vport*'))
    with device.open('r+b', buffering=0) as port:
        pending = b''
        while True:
            data = port.read(65536)
            if not data:  # Nobody is connected.
                time.sleep(0.2)
            *lines, pending = (pending + data).split(b'\n')
            for line in lines:
                reply = json.dumps(run(**json.loads(line))).encode() + b'\n'
                while reply:
                    reply = reply[port.write(reply) :]


if __name__ == '__main__':
    main()
