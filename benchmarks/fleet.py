"""Compute nodes and requests, as real nova objects."""

from __future__ import annotations

import random
from typing import Any
import uuid as uuidlib

from nova import objects
from nova.scheduler import host_manager
from oslo_utils import timeutils

from nova_pci_guard.core import report

GPUS, THREADS = 8, 128
PRODUCTS = '20b5', '2330', '26b9'
REQUEST_ID = str(uuidlib.uuid4())


def _topology() -> Any:
    cells = []
    for cell in 0, 1:
        cpus = range(cell * THREADS // 2, (cell + 1) * THREADS // 2)
        cells.append(objects.NUMACell(
            id=cell, socket=cell, cpuset=set(cpus[:8]), pcpuset=set(cpus[8:]),
            memory=1 << 19, cpu_usage=0, memory_usage=0, pinned_cpus=set(),
            siblings=[{cpu, cpu + 1} for cpu in cpus[::2]],
            mempages=[objects.NUMAPagesTopology(
                size_kb=size, total=1 << 27 if size == 4 else 0, used=0)
                for size in (4, 2048, 1 << 20)]))
    return objects.NUMATopology(cells=cells)._to_json()


def _pools(rng: random.Random, in_placement: bool, rack: int | None) -> Any:
    """GPUs of one of three models, each used or not, and two SR-IOV NICs."""
    product = rng.choice(PRODUCTS[:1] * 2 + PRODUCTS)
    use = rng.random()
    free = [index * 2 // GPUS for index in range(GPUS) if rng.random() > use]
    extra = {} if rack is None else {'rack': str(rack)}

    def pool(vendor: str, model: str, cell: int, count: int,
             **tags: str) -> Any:
        return objects.PciDevicePool(
            vendor_id=vendor, product_id=model, numa_node=cell, count=count,
            tags={**tags, **extra})

    if in_placement:
        pools = [pool('10de', product, cell, 1, dev_type='type-PCI',
                      rp_uuid=str(uuidlib.uuid4())) for cell in free]
    else:
        pools = [pool('10de', product, cell, free.count(cell),
                      dev_type='type-PCI') for cell in sorted(set(free))]
    pools += [pool('15b3', '101e', cell, rng.randint(56, 64),
                   dev_type='type-VF', physical_network='physnet1')
              for cell in (0, 1)]
    return objects.PciDevicePoolList(objects=pools)


def nodes(count: int, in_placement: bool, all_unlike: bool = False) -> Any:
    rng, topology = random.Random(count), _topology()
    made = []
    for index in range(count):
        withheld = ['0000:3b:00.0'] * (rng.random() < 0.05)
        published = report.Report(
            '0', 'enforce', timeutils.utcnow_ts() + rng.randrange(60), False,
            {'pci-held': 1} if withheld else {}, [], len(withheld), withheld,
            {})
        made.append(objects.ComputeNode(
            uuid=str(uuidlib.uuid4()), host=f'h{index}', host_ip='192.0.2.1',
            hypervisor_hostname=f'h{index}', hypervisor_type='QEMU',
            hypervisor_version=8002002, cpu_info='{}', updated_at=None,
            vcpus=THREADS, vcpus_used=rng.randrange(THREADS),
            memory_mb=1 << 20, free_ram_mb=1 << 19, local_gb=4000,
            local_gb_used=0, free_disk_gb=4000, disk_available_least=4000,
            cpu_allocation_ratio=4.0, ram_allocation_ratio=1.0,
            disk_allocation_ratio=1.0, metrics='[]', numa_topology=topology,
            supported_hv_specs=[objects.HVSpec(
                arch='x86_64', hv_type='kvm', vm_mode='hvm')],
            stats={report.KEY: published.encode()},
            pci_device_pools=_pools(
                rng, in_placement, index if all_unlike else None)))
    return made


def candidates(node: Any) -> list[Any]:
    """As placement would answer: one for each free GPU of the right model."""
    plain = {'allocations': {node.uuid: {'resources': {'VCPU': 8}}},
             'mappings': {'': [node.uuid]}}
    providers = [pool.tags['rp_uuid'] for pool in node.pci_device_pools
                 if 'rp_uuid' in pool.tags and pool.product_id == PRODUCTS[0]]
    return [
        {'allocations': {**plain['allocations'],
                         uuid: {'resources': {'CUSTOM_GPU': 1}}},
         'mappings': {'': [node.uuid], f'{REQUEST_ID}-0': [uuid]}}
        for uuid in providers] or [plain]


def offered(fleet: list[Any], in_placement: bool) -> list[Any]:
    """With PCI in placement, filters never see a host without a free GPU."""
    return [node for node in fleet if not in_placement
            or len(candidates(node)[0]['mappings']) > 1]


def host_state(node: Any) -> Any:
    state = host_manager.HostState(node.host, node.host, None)
    state.update(node, {
        'disabled': False, 'forced_down': False, 'host': node.host,
        'last_seen_up': timeutils.utcnow(), 'created_at': None}, [], {})
    state.allocation_candidates = candidates(node)
    return state


def request(numa: bool = False) -> Any:
    topology = objects.InstanceNUMATopology(cells=[objects.InstanceNUMACell(
        id=0, cpuset=set(), pcpuset=set(range(8)), memory=8192,
        cpu_policy='dedicated')]) if numa else None
    return objects.RequestSpec(
        instance_uuid=str(uuidlib.uuid4()), project_id='p', num_instances=1,
        flavor=objects.Flavor(
            vcpus=8, memory_mb=8192, root_gb=1, ephemeral_gb=0, swap=0,
            extra_specs={'pci_passthrough:alias': 'gpu:1'}),
        image=objects.ImageMeta(properties=objects.ImageMetaProps()),
        numa_topology=topology, scheduler_hints={}, instance_group=None,
        ignore_hosts=None, force_hosts=None, force_nodes=None,
        requested_destination=None, availability_zone=None,
        pci_requests=objects.InstancePCIRequests(requests=[
            objects.InstancePCIRequest(
                count=1, alias_name='gpu', request_id=REQUEST_ID,
                numa_policy='legacy',
                spec=[{'vendor_id': '10de', 'product_id': PRODUCTS[0]}])]))
