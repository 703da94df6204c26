"""Run nova's services from a script, outside a test runner."""

import functools
import os
import traceback


def run(main):
    """Call main with a print function, and exit with what it returns."""
    # Nova logs to standard output while its services start and stop.
    say = functools.partial(print, file=os.fdopen(os.dup(1), 'w'), flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    status = 2
    try:
        status = main(say)
    except BaseException:
        traceback.print_exc()
    # The services leave threads behind that would block a normal exit.
    os._exit(status)
