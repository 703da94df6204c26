"""Stage the reported failures on stock nova and with the guard."""

import textwrap
import unittest

from tests.sim import cloud  # isort: skip

from nova import version

from tests.functional import reports
from tests.sim import script

WIDTH = 37
INTRODUCTION = """\
Real, in this process: nova {} (API, conductor, scheduler, compute) and
placement, on SQLite. Simulated: the hosts, libvirt, neutron and glance.
"""


def stage(report, with_guard):
    outcomes = []

    class Staging(cloud.Cloud):
        guarded = with_guard

        def runTest(self):
            outcomes.append(report(self))

    result = unittest.TestResult()
    Staging('runTest').run(result)
    for _, trace in result.errors + result.failures:
        raise RuntimeError(f'staging failed:\n{trace}')
    return outcomes[0]


def column(outcome):
    verdict = 'right' if outcome.right else 'WRONG'
    return textwrap.wrap(f'{verdict}: {outcome.text}', WIDTH, max_lines=5)


def main(say):
    say(INTRODUCTION.format(version.version_string()))
    all_right = True
    for number, report in enumerate(reports.ALL, 1):
        say(f'[{number}/{len(reports.ALL)}] {report.__doc__}')
        say(f'    {"stock nova":{WIDTH}} | ', end='')
        stock = stage(report, with_guard=False)
        say('with the guard')
        guarded = stage(report, with_guard=True)
        left, right = column(stock), column(guarded)
        while left or right:
            say(f'    {left.pop(0) if left else "":{WIDTH}} | '
                f'{right.pop(0) if right else ""}'.rstrip())
        if stock.right:
            say('    This nova no longer has this failure.')
        say()
        all_right &= guarded.right
    return 0 if all_right else 1


if __name__ == '__main__':
    script.run(main)
