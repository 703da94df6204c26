"""Run scenarios on an emulated compute host. See docs/rig.rst."""

import argparse
import fcntl
import shutil
import signal
import sys
import time
import traceback

from tests.rig import build
from tests.rig import paths
from tests.rig import preflight
from tests.rig.progress import Failure
from tests.rig.progress import say
from tests.rig.rig import Rig
from tests.rig.scenarios import SCENARIOS


def parse_arguments() -> list[str]:
    listing = '\n'.join(
        f'  {name:16}{(scenario.__doc__ or "").splitlines()[0]}'
        for name, scenario in SCENARIOS.items()
    )
    parser = argparse.ArgumentParser(
        prog='python -m tests.rig',
        description=__doc__,
        epilog=f'scenarios:\n{listing}',
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument('scenario', nargs='*', help='default: all of them')
    names: list[str] = parser.parse_args().scenario
    if unknown := [name for name in names if name not in SCENARIOS]:
        parser.error(f'no scenario {unknown[0]}; there are:\n{listing}')
    return names or list(SCENARIOS)


def run(names: list[str]) -> int:
    """Return how many passed. Each needs the host as the last one left it,
    so the first failure ends the run."""
    passed = 0
    rig = Rig()
    try:
        build.images()
        build.wheel()
        rig.start()
        for name in names:
            if passed:
                rig.tidy()
            say(name)
            SCENARIOS[name](rig)
            rig.compute.require_no_guard_error()
            passed += 1
    except Failure as failure:
        say(f'FAILED: {failure}')
    except KeyboardInterrupt:
        say('interrupted')
    except Exception:
        traceback.print_exc()
    finally:
        rig.stop()
    return passed


def main() -> int:
    names = parse_arguments()
    if problems := preflight.problems():
        sys.exit('\n'.join(problems))
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    paths.CACHE.mkdir(parents=True, exist_ok=True)
    with (paths.CACHE / 'lock').open('w') as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f'Another run is using {paths.CACHE}.')
        shutil.rmtree(paths.RUN, ignore_errors=True)
        paths.LOGS.mkdir(parents=True)
        say(f'logs: {paths.LOGS}')
        passed = run(names)
        failed = int(passed < len(names))
        if failed:
            kept = paths.CACHE / time.strftime('failed-%Y%m%d-%H%M%S')
            shutil.copytree(paths.LOGS, kept)
            say(f'the logs are kept in {kept}')
    skipped = len(names) - passed - failed
    say('everything is stopped')
    print(f'{passed} passed, {failed} failed, {skipped} skipped')
    return failed


if __name__ == '__main__':
    sys.exit(main())
