"""Decisions that are hard to reach through the REST API."""

import json

import testtools

from nova_pci_guard.core import audit
from nova_pci_guard.core import entitlement
from nova_pci_guard.core import findings
from nova_pci_guard.core import model
from nova_pci_guard.core import report
from nova_pci_guard.core import vgpus

Code = findings.Code
A, B = '0000:01:00.0', '0000:01:00.1'
VERSION_1 = (
    '{"at":1798200000,"ceilings":{"p":0},"degraded":false,"findings":'
    '{"pci-held":1},"guard":"0.1.0","mode":"enforce","version":1,'
    '"vgpu_classes":["VGPU"],"withheld":["0000:01:00.0"],"withheld_count":1}')


def row(address, server=None, request=None, product='1'):
    return model.Row(address, 'allocated' if server else 'available', None,
                     server, request, 'v', product)


def request(request_id, product='1'):
    return model.Request(request_id, 1, products=(('v', product),))


class Reports(testtools.TestCase):

    def test_version_1_opens_whole(self):
        self.assertEqual(VERSION_1, report.decode(VERSION_1).encode())

    def test_size_is_capped_and_ceilings_outlast_the_list(self):
        big = report.decode(VERSION_1)
        big.withheld = [f'0000:{n:04x}' for n in range(2000)]
        big.ceilings = {f'{n:036}': 0 for n in range(100)}
        self.assertEqual(big.ceilings, report.decode(big.encode()).ceilings)
        big.ceilings = {f'{n:036}': 0 for n in range(2000)}
        self.assertLessEqual(len(big.encode()), report.MAX_BYTES)

    def test_any_field_of_the_wrong_type_is_garbled(self):
        fields = json.loads(VERSION_1)
        texts = [json.dumps({**fields, name: [None]}) for name in fields]
        for text in [*texts, '', '[]', '7', '[' * 5000, {'version': 1}]:
            error = self.assertRaises(
                report.UnreadableReport, report.decode, text)
            self.assertEqual('garbled', error.cause)


class Entitlement(testtools.TestCase):

    def test_two_aliases_without_request_ids_are_told_apart_by_product(self):
        rows = [row(A, 's'), row(B, 's'), row('0000:02:00.0', 's', None, '2')]
        chosen = entitlement.for_flavor(
            [request(None), request(None, '2')], rows, preferred={B})
        self.assertEqual({B, '0000:02:00.0'}, chosen.keys())

    def test_row_of_a_forgotten_request_stands_in_only_if_it_fits(self):
        rows = [row(A, 's', 'old', product='2'), row(B, 's', 'old')]
        self.assertEqual(
            {B}, entitlement.for_flavor([request('new')], rows).keys())


class Caution(testtools.TestCase):

    def found(self, server, domains=(), errors=None, **host):
        rows = {A: row(A, 's', 'r'), B: row(B, 's', 'r')}
        return {(f.code, f.device): f.repairable for f in audit.compare(
            model.Host({d.uuid: d for d in domains}, **host),
            model.Books(rows, servers={'s': server} if server else {},
                        errors=errors or {}),
            model.Policy())}

    def server(self, **fields):
        return model.Server(**{'uuid': 's', 'host': 'h', 'lives_here': True,
                               'requests': (request('r'),), **fields})

    def test_surplus_row_is_freed_only_on_full_evidence(self):
        surplus = Code.PCI_SURPLUS, B
        self.assertEqual({surplus: True}, self.found(self.server()))
        self.assertEqual({}, self.found(self.server(busy=True)))
        self.assertEqual({}, self.found(None))
        for doubtful in (
            self.found(self.server(), errors={'placement': 'down'}),
            self.found(self.server(ports=None)),
            self.found(self.server(ports=(model.Port('p', B),))),
            self.found(self.server(), [
                model.Domain('x', 'x', False, defined=frozenset([B]))]),
        ):
            self.assertIs(False, doubtful[surplus])

    def test_running_copy_of_a_departed_server_is_left_alone(self):
        copy = model.Domain('s', 'copy', True, frozenset([A]))
        self.assertEqual(
            {(Code.STALE_DOMAIN, A): False, (Code.PCI_ELSEWHERE, A): False,
             (Code.PCI_ELSEWHERE, B): True},
            self.found(self.server(lives_here=False), [copy]))

    def test_macvtap_vf_does_not_take_its_iommu_group(self):
        functions = {a: model.Function(a, iommu_group=3) for a in (A, B)}
        books = model.Books({A: row(A, 's', 'r'), B: row(B)})
        for indirect, expected in ([], [B]), ([A], []):
            guest = model.Domain('s', 's', True, frozenset([A]),
                                 indirect=frozenset(indirect))
            found = audit.compare(
                model.Host({'s': guest}, functions), books, model.Policy())
            self.assertEqual(expected, [f.device for f in found])

    def test_absent_mdev_that_may_be_cyborgs_is_not_made(self):
        self.assertEqual(
            [], vgpus.homes_for_absent(model.Host(), ['m1', 'm2'], ['p']))
        self.assertEqual([('m2', 'p')], vgpus.homes_for_absent(
            model.Host(owned={'m2': 'p'}), ['m1', 'm2'], ['p']))

    def test_domain_name_cannot_forge_a_log_line(self):
        finding = findings.Finding(Code.PCI_HELD, A, 'why', 'a\nb\x1b[2J')
        self.assertEqual(
            rf'[pci-held] {A}, held by a\nb\x1b[2J: why', str(finding))
