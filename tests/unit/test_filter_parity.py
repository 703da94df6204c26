"""Where no report says otherwise, the filter agrees with nova's."""

import copy
import uuid as uuidlib

from tests import sim  # noqa: F401  # isort: skip

import hypothesis
from hypothesis import strategies as st
from nova import exception
from nova import objects
from nova import test
from nova.pci import stats
from nova.scheduler import host_manager
from nova.scheduler.filters import pci_passthrough_filter

from nova_pci_guard import compat
from nova_pci_guard import scheduler

# Few values, so that requests often match, and shapes often repeat.
PRODUCTS = st.sampled_from(['a', 'a', 'b'])
TAGS = {
    'dev_type': st.sampled_from(['type-PCI', 'type-VF', 'type-PF', 'vdpa']),
    'physical_network': st.sampled_from(['net1', 'net2']),
    'remote_managed': st.sampled_from(['true', 'false']),
    'live_migratable': st.sampled_from(['true', 'false']),
}
POOL = st.fixed_dictionaries(
    {'product_id': PRODUCTS, 'count': st.integers(0, 4),
     'numa_node': st.integers(0, 1),
     'dev_type': st.just('type-VF') | TAGS['dev_type']},
    optional={k: v for k, v in TAGS.items() if k != 'dev_type'})
SPEC = st.fixed_dictionaries({'product_id': PRODUCTS}) | st.fixed_dictionaries(
    {}, optional={'product_id': PRODUCTS, **TAGS})
REQUEST = st.tuples(
    st.integers(1, 2), st.lists(SPEC, min_size=1, max_size=2), st.booleans())


def make_spec(requests):
    return objects.RequestSpec(
        instance_uuid=str(uuidlib.uuid4()), scheduler_hints={},
        flavor=objects.Flavor(extra_specs={}),
        pci_requests=objects.InstancePCIRequests(requests=[
            objects.InstancePCIRequest(
                count=count, spec=specs, request_id=str(uuidlib.uuid4()),
                alias_name=None if for_port else f'alias{index}')
            for index, (count, specs, for_port) in enumerate(requests)]))


def make_host(name, pools, spec, in_placement, random):
    host = host_manager.HostState(name, name, None)
    providers = [str(uuidlib.uuid4()) for _ in pools]
    host.pci_stats = stats.PciDeviceStats(objects.NUMATopology(), [
        objects.PciDevicePool.from_dict(dict(
            pool, vendor_id='v', **{'rp_uuid': uuid} if in_placement else {}))
        for pool, uuid in zip(pools, providers)])
    # A provider with no pool is one whose devices are all withheld.
    providers = [*providers, *providers, str(uuidlib.uuid4())]
    host.allocation_candidates = [
        {'allocations': {}, 'mappings': {'': [name], **{
            f'{request.request_id}-{index}': [random.choice(providers)]
            for request in spec.pci_requests.requests
            if in_placement and request.alias_name
            for index in range(request.count)}}}
        for _ in range(3)]
    return host


def survivors(cls, hosts, spec):
    """Three servers of a multi-create, each consuming from the first host."""
    rounds = []
    for _ in range(3):
        hosts = list(cls().filter_all(hosts, spec))
        rounds.append([(h.host, list(h.allocation_candidates)) for h in hosts])
        for host in hosts[:1]:
            mapping = [host.allocation_candidates[0]['mappings']] if (
                compat.has_allocation_candidates()) else []
            try:
                host.pci_stats.apply_requests(
                    spec.pci_requests.requests, *mapping)
            except exception.PciDeviceRequestFailed:
                break
    return rounds


class Parity(test.NoDBTestCase):

    def test_verdicts_and_candidates_equal_stock(self):
        verdicts = set()

        @hypothesis.settings(
            max_examples=300, derandomize=True, deadline=None, database=None,
            suppress_health_check=list(hypothesis.HealthCheck))
        @hypothesis.given(
            st.lists(st.lists(POOL, max_size=4), min_size=1, max_size=3),
            st.lists(REQUEST, max_size=3), st.booleans(),
            st.randoms(use_true_random=True))
        def check(shapes, requests, in_placement, random):
            in_placement &= compat.has_allocation_candidates()
            spec = make_spec(requests)
            # Each shape twice, so that remembered verdicts are used.
            hosts = [make_host(f'h{index}', pools, spec, in_placement, random)
                     for index, pools in enumerate(shapes * 2)]
            twins = [copy.copy(host) for host in hosts]
            for twin in twins:
                twin.pci_stats = copy.deepcopy(twin.pci_stats)
            expected = survivors(
                pci_passthrough_filter.PciPassthroughFilter, hosts, spec)
            self.assertEqual(
                expected, survivors(scheduler.PciGuardFilter, twins, spec))
            if requests:
                verdicts.add((in_placement, bool(expected[0])))

        check()
        self.assertEqual(
            4 if compat.has_allocation_candidates() else 2, len(verdicts))
