"""A short, seeded run of the soak."""

import testtools

from nova_pci_guard import compat
from tests.soak import machine


class Soak(testtools.TestCase):

    def test_random_operations_leave_no_disagreement(self):
        run = machine.explore(2, 25, compat.has_allocation_candidates())
        self.assertEqual('', run.failure, run.steps)
        self.assertGreater(run.performed, 10)
