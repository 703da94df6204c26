"""Run nova's own device tests, from its wheel, with the guard loaded.

usage: python -m tests.upstream [PATTERN]

A test that fails is run again on stock nova, and counts only if it passes
there.
"""

import collections
import re
import sys
import tempfile
import unittest

from tests.sim import services  # isort: skip

import nova.conf
from nova.tests.functional.libvirt import base
from testtools import testsuite

from tests.sim import script

CONF = nova.conf.CONF
MODULES = ('test_pci_sriov_servers', 'test_pci_in_placement', 'test_vgpu',
           'test_reshape')


class Loading:
    """Hooks into nova's base class, which hard-codes the stock driver."""

    guarded = True

    def __init__(self, home):
        stock_scheduler = base.ServersTestBase._setup_scheduler_service

        def compute(test):
            test.flags(group='wsgi', api_paste_config=services.paste_config())
            test.flags(state_path=tempfile.mkdtemp(dir=home), compute_driver=(
                'pci_guard' if self.guarded else 'libvirt') + '.LibvirtDriver')

        def scheduler(test):
            # Beside the stock filter: nova's tests assert that it is called.
            options = CONF.filter_scheduler
            if self.guarded:
                test.flags(group='filter_scheduler', available_filters=[
                    *options.available_filters, services.FILTER])
                test.ADDITIONAL_FILTERS = [
                    *test.ADDITIONAL_FILTERS, 'PciGuardFilter']
            return stock_scheduler(test)

        services.load_guard(home)
        base.ServersTestBase._setup_compute_service = compute
        base.ServersTestBase._setup_scheduler_service = scheduler

    def failure(self, test, guarded):
        self.guarded = guarded
        result = unittest.TestResult()
        type(test)(test._testMethodName).run(result)
        return ''.join(trace for _, trace in result.errors + result.failures)


def main(say):
    pattern = sys.argv[1] if len(sys.argv) > 1 else ''
    suite = unittest.defaultTestLoader.loadTestsFromNames(
        f'nova.tests.functional.libvirt.{name}' for name in MODULES)
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as home:
        loading = Loading(home)
        for test in testsuite.iterate_tests(suite):
            name = '.'.join(test.id().split('.')[-2:])
            if not re.search(pattern, test.id()):
                continue
            failure = loading.failure(test, guarded=True)
            if not failure:
                verdict = 'passed'
            elif loading.failure(test, guarded=False):
                verdict = 'failed on stock nova too'
            else:
                verdict = 'FAILED'
            counts[verdict] += 1
            say(f'{name}: {verdict}')
            if verdict == 'FAILED':
                say(failure[failure.rfind('Traceback'):][-2000:])
    say(', '.join(f'{count} {verdict}' for verdict, count in counts.items()))
    return int(bool(counts['FAILED']) or not counts['passed'])


if __name__ == '__main__':
    script.run(main)
