"""What the host shows, what nova's books say, and what the operator wants.

A "device" is a PCI address or an mdev's UUID. A "parent" is the libvirt name
of a device that makes mdevs. Annotations are evaluated when a snapshot is
loaded, so they use the spellings of Python 3.8.
"""

import collections
import dataclasses
import functools
from typing import Dict
from typing import FrozenSet
from typing import List
from typing import Mapping
from typing import Optional
from typing import Tuple

from nova_pci_guard.core import address
from nova_pci_guard.core import findings


@dataclasses.dataclass(frozen=True)
class Domain:
    uuid: str
    name: str
    running: bool
    # Devices in the live XML, and in the persistent XML.
    live: FrozenSet[str] = frozenset()
    defined: FrozenSet[str] = frozenset()
    # Those held through macvtap or vDPA, which opens no IOMMU group.
    indirect: FrozenSet[str] = frozenset()

    @functools.cached_property
    def devices(self) -> FrozenSet[str]:
        return self.live | self.defined

    @property
    def mdevs(self) -> List[str]:
        return sorted(d for d in self.devices if not address.is_pci(d))


@dataclasses.dataclass(frozen=True)
class Function:
    """A PCI function."""

    address: str
    vendor_id: str = ''
    product_id: str = ''
    pf: Optional[str] = None
    iommu_group: Optional[int] = None


@dataclasses.dataclass(frozen=True)
class Mdev:
    uuid: str
    name: str
    parent: str
    type: str
    # An inactive mdev is only a definition, and takes no room.
    active: bool = True


@dataclasses.dataclass(frozen=True)
class Parent:
    name: str
    # Type -> how many more can be made.
    room: Mapping[str, int]
    # The PF's address, where the parent is a VF.
    card: Optional[str] = None
    # Type -> how many the whole card holds, where its driver says.
    card_limits: Mapping[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Host:
    """After a failed read, a part keeps its last known content."""

    domains: Mapping[str, Domain] = dataclasses.field(default_factory=dict)
    # None until libvirt has listed them once.
    functions: Optional[Mapping[str, Function]] = None
    mdevs: Mapping[str, Mdev] = dataclasses.field(default_factory=dict)
    parents: Mapping[str, Parent] = dataclasses.field(default_factory=dict)
    # Device -> the process outside libvirt that has it open.
    strays: Mapping[str, str] = dataclasses.field(default_factory=dict)
    typeless_vfs: FrozenSet[str] = frozenset()
    # From the state file: mdev -> parent, mdev -> server, device -> reason.
    owned: Mapping[str, str] = dataclasses.field(default_factory=dict)
    incoming: Mapping[str, str] = dataclasses.field(default_factory=dict)
    quarantine: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Source -> why it could not be read.
    errors: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def holders(self) -> Mapping[str, List[Domain]]:
        """Device -> the domains that name it, running ones first."""
        found: Dict[str, List[Domain]] = collections.defaultdict(list)
        for domain in sorted(
            self.domains.values(), key=lambda d: (not d.running, d.name)
        ):
            for device in domain.devices:
                found[device].append(domain)
        return dict(found)


@dataclasses.dataclass(frozen=True)
class Row:
    """A row of pci_devices."""

    address: str
    status: str
    pf: Optional[str] = None
    server: Optional[str] = None
    request_id: Optional[str] = None
    vendor_id: str = ''
    product_id: str = ''
    # Set with PCI in placement.
    provider: Optional[str] = None

    @property
    def available(self) -> bool:
        return self.status == 'available'


@dataclasses.dataclass(frozen=True)
class Request:
    """A server's request for PCI devices, from its flavor or for a port."""

    # Before 2023.1 a flavor's requests had no id.
    id: Optional[str]
    count: int
    for_port: bool = False
    port: Optional[str] = None
    # Acceptable (vendor_id, product_id) pairs; None matches anything.
    products: Tuple[Tuple[Optional[str], Optional[str]], ...] = ()

    def accepts(self, row: Row) -> bool:
        return any(
            vendor in (None, row.vendor_id)
            and product in (None, row.product_id)
            for vendor, product in self.products
        )


@dataclasses.dataclass(frozen=True)
class Port:
    id: str
    address: Optional[str]
    bound_here: bool = True


@dataclasses.dataclass(frozen=True)
class Server:
    uuid: str
    host: Optional[str]
    lives_here: bool
    # A task, a migration or a port attach is in progress.
    busy: bool = False
    requests: Tuple[Request, ...] = ()
    # None where neutron could not be asked.
    ports: Optional[Tuple[Port, ...]] = ()
    # It carries a migration context: the devices before and after a move.
    move_context: bool = False
    # What its flavor asks for, where that was read.
    vgpus: Optional[int] = None


@dataclasses.dataclass(frozen=True)
class Provider:
    uuid: str
    # Server -> amount. A migration's share is counted to its server.
    allocations: Mapping[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Offer:
    """What nova is configured to offer on a parent."""

    type: str
    resource_class: str


@dataclasses.dataclass(frozen=True)
class Books:
    rows: Mapping[str, Row] = dataclasses.field(default_factory=dict)
    # Addresses that nova is configured to use but has no row for.
    unlisted: FrozenSet[str] = frozenset()
    servers: Mapping[str, Server] = dataclasses.field(default_factory=dict)
    # By parent.
    offers: Mapping[str, Offer] = dataclasses.field(default_factory=dict)
    vgpu_providers: Mapping[str, Provider] = dataclasses.field(
        default_factory=dict)
    pci_providers: Tuple[Provider, ...] = ()
    # Source -> why it could not be read.
    errors: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def allocations_on(self, parent: str) -> Mapping[str, int]:
        provider = self.vgpu_providers.get(parent)
        return provider.allocations if provider else {}


@dataclasses.dataclass(frozen=True)
class Policy:
    enforce: bool = True
    mdev_cleanup: str = 'owned'
    card_limits: Mapping[str, int] = dataclasses.field(default_factory=dict)
    ignore: FrozenSet[findings.Code] = frozenset()

    def acts_on(self, code: findings.Code) -> bool:
        return self.enforce and code not in self.ignore
