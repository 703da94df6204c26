"""The command, against real nova on simulated hosts."""

import contextlib
import io
import json
import os
import threading
import time

import fixtures
from nova import objects
from nova.conductor import manager as conductor
from nova.objects import base as objects_base
from nova.tests.fixtures import libvirt as fake
from testtools import content

from nova_pci_guard.cli import main
from tests.sim import cloud
from tests.sim.cloud import GPU
from tests.sim.cloud import VGPU


class Operator(cloud.Cloud):
    """Runs the command in the process that all of nova's services share."""

    def setUp(self):
        super().setUp()
        self.conductor_calls = []
        self.conductor_is_up = threading.Event()
        self.conductor_is_up.set()
        self.addCleanup(self.conductor_is_up.set)

    def _conductor_with_its_own_database(self):
        dispatch = conductor.ConductorManager._object_dispatch

        def dispatch_locally(manager, target, method, args, kwargs):
            self.conductor_calls.append(method)
            if not self.conductor_is_up.is_set():
                self.conductor_is_up.wait()
                return None
            with self._indirection(None):
                return dispatch(manager, target, method, args, kwargs)
        return fixtures.MockPatchObject(
            conductor.ConductorManager, '_object_dispatch', dispatch_locally)

    @contextlib.contextmanager
    def _indirection(self, api):
        before = objects_base.NovaObject.indirection_api
        objects_base.NovaObject.indirection_api = api
        try:
            yield
        finally:
            objects_base.NovaObject.indirection_api = before

    def command(self, machine, *argv):
        """The exit code and the output. Errors go to self.stderr."""
        def connect(uri, auth, flags):
            self.assertEqual(fake.VIR_CONNECT_RO, flags)
            return machine.connection

        if machine:
            self.flags(host=machine.name)
        out, err = io.StringIO(), io.StringIO()
        with contextlib.ExitStack() as stack:
            for context in (
                # The fixtures have set up the configuration and databases.
                fixtures.MockPatch('nova.config.parse_args'),
                fixtures.MockPatch('nova.db.api.api.configure'),
                fixtures.MockPatch('nova.db.main.api.configure'),
                fixtures.MockPatchObject(fake, 'openAuth', connect),
                self._conductor_with_its_own_database(),
                self._indirection(None),
                contextlib.redirect_stdout(out),
                contextlib.redirect_stderr(err),
            ):
                stack.enter_context(context)
            code = main.main([*argv, '--config-file', 'nova.conf'])
        self.stderr = err.getvalue()
        self.addDetail(f'{len(self.getDetails())} {argv[0]}',
                       content.text_content(out.getvalue() + self.stderr))
        return code, out.getvalue()

    def document(self, machine, *argv, expect):
        code, text = self.command(machine, *argv, '-f', 'json')
        self.assertEqual(expect, code, self.stderr + text)
        return json.loads(text)

    def audit(self, machine, *argv, expect):
        """Device -> its row, and the findings."""
        found = self.document(machine, 'audit', *argv, expect=expect)
        return ({row['device']: row for row in found['devices']},
                found['findings'])


def codes(findings):
    return sorted((f['code'], f['device']) for f in findings)


class Audit(Operator):

    def test_finds_a_held_vf_under_stock_nova_and_changes_nothing(self):
        host = self.host(guarded=False, gpus=1, vfs=2, parents=1)
        port = self.port()
        kept = self.boot({**GPU, **VGPU}, ports=[port])
        lost = self.boot(ports=[self.port()])
        held, = self.devices(lost)
        self.delete_while_down(lost)
        self.periodic()
        before = self._everything(host)

        rows, findings = self.audit(host, expect=1)

        self.assertEqual([('pci-held', held)], codes(findings))
        self.assertFalse(findings[0]['handled'])
        self.assertIn('the guard is off', findings[0]['action'])
        self.assertEqual(('available', host.domains[lost].name()),
                         (rows[held]['nova'], rows[held]['libvirt']))
        vf, = set(host.vfs) - {held}
        self.assertEqual((f'allocated {kept}', port),
                         (rows[vf]['nova'], rows[vf]['neutron']))
        mdev, = host.mdevs
        self.assertEqual(kept, rows[mdev]['placement'])
        self.assertIn('get_by_compute_node', self.conductor_calls)
        self.assertEqual(before, self._everything(host))

        path = os.path.join(self.directory, 'snapshot.json')
        live = self.command(host, 'audit', '--save', path)
        self.assertEqual(live, self.command(None, 'audit', '--from', path))
        code, text = self.command(host, 'explain', kept.upper())
        self.assertEqual(0, code)
        for evidence in port, vf, mdev, host.gpus[0]:
            self.assertIn(evidence, text)

    def _everything(self, host):
        return (
            {a: (r.status, r.updated_at) for a, r in self.rows(host).items()},
            self.node(host).updated_at,
            self.placement.get('/resource_providers').body,
            [domain.XMLDesc(0) for domain in host.domains.values()],
            list(os.walk(self.directory)))

    def test_agrees_with_the_driver(self):
        host = self.host(gpus=3, parents=2)
        self.boot(GPU)
        self.assertEqual([], self.audit(host, expect=0)[1])
        free = [a for a, row in self.rows(host).items() if row.is_available()]
        host.connection.foreign_domain(
            free[0], host.make_mdev(host.parents[0]).uuid)
        host.start_stray(free[1])
        self.periodic()
        rows, findings = self.audit(host, expect=1)
        self.assertEqual(['mdev-unallocated', 'pci-held', 'stray-holder'],
                         sorted(f['code'] for f in findings))
        self.assertEqual({f['code']: 1 for f in findings},
                         self.report(host)['findings'])
        self.assertTrue(all(f['handled'] for f in findings))
        self.assertEqual('open', rows[free[1]]['kernel'])

    def test_unreachable_source_is_unknown_and_never_clean(self):
        host = self.host(vfs=1, parents=1)
        self.boot(VGPU, ports=[self.port()])
        vf, mdev = host.vfs[0], next(iter(host.mdevs))

        def assert_unknown(account, device):
            started = time.monotonic()
            rows, findings = self.audit(host, '--timeout', '2', expect=2)
            self.assertLess(time.monotonic() - started, 20)
            self.assertEqual('unknown', rows[device][account])
            self.assertEqual(
                {('source-unreadable', account)},
                {(f['code'], f['device'].split()[0]) for f in findings})
            return findings[0]['evidence']

        host.outage = {'listAllDomains', 'listAllDevices', 'listDevices'}
        self.assertIn('Broken pipe', assert_unknown('libvirt', vf))
        host.outage = set()

        refusal = OSError('no route to https://nova:s3cret@neutron/v2.0')
        with fixtures.MockPatchObject(
                self.neutron, 'list_ports', side_effect=refusal):
            self.assertIn('https://***@neutron', assert_unknown('neutron', vf))

        never = threading.Event()
        self.addCleanup(never.set)
        with fixtures.MockPatch(
                'nova.scheduler.client.report.SchedulerReportClient.get',
                lambda *args, **kwargs: never.wait()):
            self.assertIn('within 2 s', assert_unknown('placement', mdev))

        self.conductor_is_up.clear()
        self.assertIn('the conductor did not answer within 2 s',
                      assert_unknown('nova', vf))


class AuditWithPciInPlacement(Operator):
    pci_in_placement = True

    def test_shows_each_devices_allocation(self):
        host = self.host(guarded=False, gpus=2)
        server = self.boot(GPU)
        used, = self.devices(server)
        spare, = set(host.gpus) - {used}
        rows, _ = self.audit(host, expect=0)
        self.assertEqual((server, 'free'),
                         (rows[used]['placement'], rows[spare]['placement']))


class Quarantine(Operator):

    def test_pci_device_is_skipped_until_it_is_released(self):
        host = self.host(gpus=2)
        guest = self.boot(GPU)
        used, = self.devices(guest)
        spare, = set(host.gpus) - {used}
        for spelling in f'0000{spare.upper()}', used[5:]:
            code, text = self.command(
                host, 'quarantine', spelling, '--reason', 'Xid 79\n\x1b[2J')
            self.assertEqual((0, ''), (code, self.stderr))
        self.assertIn(f'Domain {host.domains[guest].name()} keeps', text)
        self.boot(GPU, expect='ERROR')
        self.assertEqual([used], self.devices(guest))
        self.assertTrue(self.logged('Withholding', spare, r'79\n\x1b[2J'))

        self.restart(host)
        self.delete(guest)
        self.boot_finds_no_host(GPU)
        self.assertEqual(
            (0, ''.join(f'{gpu} Xid 79\\n\\x1b[2J\n' for gpu in host.gpus)),
            self.command(host, 'quarantine', '--list', '-f', 'value'))
        self.assertEqual([('quarantined', gpu) for gpu in host.gpus],
                         codes(self.audit(host, expect=0)[1]))

        self.assertEqual(0, self.command(host, 'release', spare)[0])
        self.periodic()
        self.assertEqual([spare], self.devices(self.boot(GPU)))
        self.assertEqual((2, ''), self.command(host, 'release', spare))
        self.assertIn('is not quarantined', self.stderr)

    def test_mdev_parent_is_skipped(self):
        host = self.host(parents=2)
        self.command(host, 'quarantine', host.parents[0], '--reason', 'ECC')
        self.periodic()
        mdev, = self.devices(self.boot(VGPU))
        self.assertEqual(host.parents[1], host.mdevs[mdev].parent_name)
        self.boot_finds_no_host(VGPU)
        self.assertEqual(
            (2, ''), self.command(host, 'quarantine', mdev, '--reason', 'x'))
        self.assertIn('quarantine its parent', self.stderr)

    def test_says_when_it_would_have_no_effect(self):
        host = self.host(guarded=False, gpus=1)
        self.assertEqual((2, ''), self.command(
            host, 'quarantine', 'ff:00.0', '--reason', 'typo'))
        self.assertIn('offers no PCI device or mdev parent 0000:ff:00.0',
                      self.stderr)
        self.command(host, 'quarantine', host.gpus[0], '--reason', 'early')
        self.assertIn('the guard is off', self.stderr)


class Fleet(Operator):
    NUMBER_OF_CELLS = 2

    def test_lists_every_compute_worst_first(self):
        self.flags(group='api_database', connection='sqlite://')
        self.host('clean', gpus=1)
        held = self.host('held', gpus=1)
        self.host('stock', guarded=False, gpus=1)
        held.connection.foreign_domain(*held.gpus)
        self.periodic()

        hosts = self.document(None, 'fleet', expect=2)['hosts']
        self.assertEqual(
            [('held', 'findings'), ('stock', 'unguarded'), ('clean', 'clean')],
            [(row['host'], row['status']) for row in hosts])
        self.assertEqual(
            ('enforce', held.gpus, {'pci-held': 1}),
            (hosts[0]['mode'], hosts[0]['withheld'], hosts[0]['findings']))
        code, text = self.command(None, 'fleet', '--guarded-only')
        self.assertEqual(1, code)
        self.assertIn(held.gpus[0], text)

        get_all = objects.ComputeNodeList.get_all
        never = threading.Event()
        self.addCleanup(never.set)

        def cell2_hangs(context):
            if context.cell_uuid == self.cell_mappings['cell2'].uuid:
                return never.wait()
            return get_all(context)
        with fixtures.MockPatchObject(
                objects.ComputeNodeList, 'get_all', cell2_hangs):
            down, *rest = self.document(
                None, 'fleet', '--guarded-only', '--timeout', '2',
                expect=2)['hosts']
        self.assertEqual(('cell2', 'cell-down', 2),
                         (down['cell'], down['status'], len(rest)))


class Check(Operator):

    def _results(self, host, expect):
        found = self.document(host, 'check', expect=expect)['checks']
        return {row['check']: row['details'] for row in found
                if row['result'] != 'Success'}

    def test_sees_a_compute_that_was_not_restarted(self):
        host = self.host(guarded=False, gpus=1)
        os.chmod(self.directory, 0o777)
        self.flags(compute_driver='pci_guard.LibvirtDriver')
        problems = self._results(host, expect=2)
        self.assertEqual(['Running guard'], list(problems))
        self.assertIn('Restart it', problems['Running guard'])
        self.restart(host, guarded=True)
        self.assertEqual({}, self._results(host, expect=0))

        self.patch('nova.compute.resource_tracker.ResourceTracker._move_claim',
                   fixtures.MonkeyPatch.delete)
        self.assertIn('_move_claim is missing',
                      self._results(host, expect=2)['Nova release'])
