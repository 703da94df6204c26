"""The five reported failures: wrong on stock nova, right with the guard."""

from tests.functional import reports
from tests.sim import cloud
from tests.sim.cloud import stock_fails


class Reports(cloud.Cloud):

    def check(self, report):
        outcome = report(self)
        self.assertTrue(outcome.right, outcome.text)
        self.assert_books_true()

    @stock_fails('is in use by driver QEMU')
    def test_busy_vf(self):
        self.check(reports.busy_vf)

    @stock_fails('the guest has 3 GPU')
    def test_rebuild_adds_gpus(self):
        self.check(reports.rebuild_adds_gpus)

    @stock_fails('6 vGPUs offered before.* 2 idle mdev')
    def test_idle_mdevs(self):
        self.check(reports.idle_mdevs)

    @stock_fails('given 2 GPU', when=reports.ABORTS_A_CLONE)
    def test_reschedule(self):
        self.check(reports.reschedule)

    @stock_fails('does not start')
    def test_host_reboot(self):
        self.check(reports.host_reboot)
