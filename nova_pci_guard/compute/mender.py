"""The repair for each finding code.

Rows change only through the tracker's own objects, which would overwrite any
other edit. Nova's update, which follows the audit, saves them.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from nova import objects

from nova_pci_guard import compat
from nova_pci_guard.compute import books as books_api
from nova_pci_guard.compute import mdevs as mdevs_api
from nova_pci_guard.compute import placement as placement_api
from nova_pci_guard.compute import ports
from nova_pci_guard.core import findings
from nova_pci_guard.core import model
from nova_pci_guard.host import scanner as scanner_api

Code = findings.Code
Finding = findings.Finding


class RepairRefused(Exception):
    pass


@dataclasses.dataclass
class Mender:
    context: Any
    pci_tracker: Any
    books: model.Books
    driver: Any
    scanner: scanner_api.Scanner
    placement: placement_api.Placement
    mdevs: mdevs_api.MdevKeeper

    def mend(self, batch: list[Finding]) -> None:
        first = batch[0]
        if first.code is Code.MDEV_WRONG_PARENT:
            self._move_allocations(batch)
            return
        {
            Code.PCI_APPEARED: self._read_devices_again,
            Code.STALE_DOMAIN: self._take_out_of_domain,
            Code.STALE_MOVE_CONTEXT: self._drop_move_context,
            Code.PCI_UNRECORDED: self._allocate_row,
            Code.PCI_ELSEWHERE: self._free_row,
            Code.PCI_SURPLUS: self._free_row,
            Code.PORT_REQUEST_STALE: self._drop_request,
            Code.PORT_MISBOUND: self._rebind_port,
            Code.ALLOCATION_SURPLUS: self._trim_allocation,
            Code.MDEV_OBSOLETE: self._remove_mdev,
            Code.MDEV_IDLE: self._remove_mdev,
            Code.MDEV_MISSING: self._revive_mdev,
        }[first.code](first)

    def _device(self, finding: Finding) -> Any:
        return next(device for device in self.pci_tracker.pci_devs
                    if device.address == finding.device)

    def _instance(self, finding: Finding) -> Any:
        instance = objects.Instance.get_by_uuid(
            self.context, finding.server,
            expected_attrs=['pci_devices', 'pci_requests', 'info_cache'])
        if instance.task_state is not None:
            raise RepairRefused(f'the server has begun {instance.task_state}')
        return instance

    def _read_devices_again(self, finding: Finding) -> None:
        compat.forget_pci_devices(self.driver)
        listed = json.loads(self.driver._get_pci_passthrough_devices())
        present = {device['address'] for device in listed}
        # Nova would delete the rows of absent devices, which may yet return.
        listed += [
            {field: getattr(device, field) for field in (
                'address', 'parent_addr', 'vendor_id', 'product_id',
                'dev_type', 'dev_id', 'label', 'numa_node')}
            for device in self.pci_tracker.pci_devs
            if device.address not in present]
        self.pci_tracker.update_devices_from_hypervisor_resources(
            json.dumps(listed))
        # Other repairs find a row by the id that saving gives it.
        self.pci_tracker.save(self.context)

    def _take_out_of_domain(self, finding: Finding) -> None:
        hypervisor = self.driver.hypervisor()
        for name, element in hypervisor.defined_devices(
                finding.server).items():
            if finding.device in (name, self.scanner.link_address(name)):
                hypervisor.undefine_device(finding.server, element)

    def _drop_move_context(self, finding: Finding) -> None:
        instance = self._instance(finding)
        # Its rows must carry the right ids before the requests change.
        self.pci_tracker.save(self.context)
        instance.pci_requests = objects.InstancePCIRequests(
            instance_uuid=instance.uuid,
            requests=books_api.requests_after_failed_move(instance))
        instance.save(expected_task_state=[None])
        instance.drop_migration_context()

    def _allocate_row(self, finding: Finding) -> None:
        tracker, device = self.pci_tracker, self._device(finding)
        instance = self._instance(finding)
        if device.is_available():
            device.claim(instance.uuid)
            # The claim also took its PF, or its VFs.
            for pooled in tracker.stats.get_free_devs():
                if not pooled.is_available():
                    tracker.stats.remove_device(pooled)
        device.request_id = finding.target or None
        if device.status == 'claimed':
            device.allocate(instance)
            tracker.allocations[instance.uuid].append(device)
            claims = tracker.claims.pop(instance.uuid, [])
            if any(claim is not device for claim in claims):
                tracker.claims[instance.uuid] = [
                    claim for claim in claims if claim is not device]

    def _free_row(self, finding: Finding) -> None:
        self.pci_tracker.free_device(
            self._device(finding), self._instance(finding))

    def _drop_request(self, finding: Finding) -> None:
        instance = self._instance(finding)
        # Its row must be gone from the database before the request is.
        self.pci_tracker.save(self.context)
        instance.pci_requests.requests = [
            request for request in instance.pci_requests.requests
            if request.request_id != finding.target]
        instance.save(expected_task_state=[None])

    def _rebind_port(self, finding: Finding) -> None:
        ports.rebind(self.context, self._instance(finding), finding.target,
                     self._device(finding))

    def _trim_allocation(self, finding: Finding) -> None:
        self.placement.trim(finding.server, finding.target, sum(
            (row.server, row.provider) == (finding.server, finding.target)
            for row in self.books.rows.values()))

    def _remove_mdev(self, finding: Finding) -> None:
        self.mdevs.remove(self.scanner.last.mdevs[finding.device])

    def _revive_mdev(self, finding: Finding) -> None:
        self.mdevs.revive(finding.device, finding.target)

    def _move_allocations(self, batch: list[Finding]) -> None:
        moves = []
        for finding in batch:
            parent = self.scanner.last.mdevs[finding.device].parent
            source, target = (self.books.vgpu_providers[name].uuid
                              for name in (finding.target, parent))
            # The flavor may require or forbid any of them.
            if self.placement.traits(source) != self.placement.traits(target):
                raise RepairRefused(
                    f'{finding.target} and {parent} have different traits')
            moves.append(placement_api.Move(
                finding.server, self.books.offers[parent].resource_class,
                source, target))
        self.placement.move(moves)
