"""Run nova's services from a script, outside a test runner."""

import functools
import os
import sys
import traceback


def run(main):
    """Call main with a print function, and exit with what it returns."""
    say = functools.partial(print, file=sys.stdout, flush=True)
    status = 2
    try:
        # Nova logs to standard output while its services stop.
        with open(os.devnull, 'w') as sys.stdout:
            status = main(say)
    except BaseException:
        traceback.print_exc()
    # The services leave threads behind that would block a normal exit.
    os._exit(status)
