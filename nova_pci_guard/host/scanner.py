"""Put libvirt, the kernel and the state file together into one view."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any
from typing import Callable
from typing import Generic
from typing import Iterable
from typing import TypeVar

from nova_pci_guard.core import address
from nova_pci_guard.core import model
from nova_pci_guard.host import hypervisor
from nova_pci_guard.host import kernel
from nova_pci_guard.host import state
from nova_pci_guard.host import xml

T = TypeVar('T')
_NOTHING = xml.Named()


class _Parsed(Generic[T]):
    """Skips the parse of a text that has not changed since the last scan.

    The XML itself is always fetched again. So no missed event or reconnect
    can leave a stale answer here, and there is nothing to invalidate.
    """

    def __init__(self, parse: Callable[[str], T]) -> None:
        self._parse = parse
        self._last: dict[str, T] = {}
        self._current: dict[str, T] = {}

    def begin_scan(self) -> None:
        self._last, self._current = self._current, {}

    def one(self, text: str) -> T:
        found = self._last.get(text)
        if found is None:
            found = self._parse(text)
        self._current[text] = found
        return found

    def all(self, texts: Iterable[str]) -> list[T]:
        self.begin_scan()
        return [self.one(text) for text in texts]


class Scanner:
    """A part that cannot be read keeps its content, and is named in errors."""

    def __init__(
        self,
        connect: Callable[[], hypervisor.Hypervisor],
        state_file: state.StateFile,
    ) -> None:
        self._connect = connect
        self._state_file = state_file
        self._kernel = kernel.Kernel()
        self._lock = threading.Lock()
        self._domain_xml = _Parsed(xml.domain)
        self._function_xml = _Parsed(xml.function_or_link)
        self._mdev_xml = _Parsed(xml.mdev)
        self._parent_xml = _Parsed(xml.parent)
        self._links: dict[str, str | None] = {}
        self._links_in_use: set[str] = set()
        self._errors: dict[str, str] = {}
        self.last = model.Host()

    def everything(self) -> model.Host:
        return self._scan(
            ('state file', self._read_state),
            ('libvirt PCI devices', self._read_functions),
            ('libvirt mdev parents', self._read_parents),
            ('libvirt mdevs', self._read_mdevs),
            ('libvirt domains', self._read_domains),
            ('kernel', self._read_kernel),
        )

    def for_pci_claim(self) -> model.Host:
        return self._scan(
            ('state file', self._read_state),
            ('libvirt domains', self._read_domains),
            ('kernel', self._read_kernel),
        )

    def for_mdev_choice(self) -> model.Host:
        return self._scan(
            ('state file', self._read_state),
            ('libvirt mdevs', self._read_mdevs),
            ('libvirt domains', self._read_domains),
        )

    def devices_of(self, uuid: str) -> frozenset[str]:
        """What one domain names now, links aside."""
        found = self._connect().domain(uuid)
        if found is None:
            return frozenset()
        if found.error:
            raise xml.UnparsableXML(found.error)
        return frozenset().union(*(
            xml.domain(text).devices
            for text in (found.live, found.defined) if text))

    def link_address(self, name: str) -> str | None:
        return self._links.get(name)

    def _scan(self, *parts: tuple[str, Callable[[], None]]) -> model.Host:
        with self._lock:
            for source, read in parts:
                self._errors.pop(source, None)
                try:
                    read()
                except Exception as exc:
                    self._errors[source] = str(exc) or type(exc).__name__
            self._keep(errors=dict(self._errors))
            return self.last

    def _keep(self, **parts: Any) -> None:
        self.last = dataclasses.replace(self.last, **parts)

    def _read_state(self) -> None:
        self._keep(**vars(self._state_file.read()))

    def _read_functions(self) -> None:
        found = self._function_xml.all(self._connect().functions_and_links())
        # A netdev that vanished keeps its address while a domain names it.
        self._links = {
            **{name: self._links.get(name) for name in self._links_in_use},
            **{f.name: f.address for f in found if isinstance(f, xml.Link)}}
        self._keep(functions={
            f.address: f for f in found if isinstance(f, model.Function)})

    def _read_parents(self) -> None:
        parents = {}
        limits: dict[tuple[str, str], int | None] = {}
        for parent in self._parent_xml.all(self._connect().parents()):
            function = address.parse(parent.name)
            if parent.card and function:
                stated = {}
                for mdev_type in parent.room:
                    key = parent.card, mdev_type
                    if key not in limits:
                        limits[key] = self._kernel.card_limit(
                            function, mdev_type)
                    if limits[key]:
                        stated[mdev_type] = limits[key] or 0
                parent = dataclasses.replace(parent, card_limits=stated)
            parents[parent.name] = parent
        self._keep(parents=parents)

    def _read_mdevs(self) -> None:
        texts, inactive = self._connect().mdevs()
        mdevs: dict[str, model.Mdev] = {}
        for mdev in self._mdev_xml.all(texts):
            if mdev.name not in inactive:
                mdevs[mdev.uuid] = mdev
            else:
                # One UUID can be defined on two parents; the active one wins.
                mdevs.setdefault(
                    mdev.uuid, dataclasses.replace(mdev, active=False))
        self._keep(mdevs=mdevs)

    def _read_domains(self) -> None:
        listed = self._connect().domains()
        self._domain_xml.begin_scan()
        self._links_in_use = set()
        domains, failures = {}, []
        for found in listed:
            try:
                domains[found.uuid] = self._domain(found)
            except xml.UnparsableXML as exc:
                failures.append(f'domain {found.name}: {exc}')
                if found.uuid in self.last.domains:
                    domains[found.uuid] = self.last.domains[found.uuid]
        self._keep(domains=domains)
        if failures:
            raise xml.UnparsableXML('; '.join(failures[:3]))

    def _domain(self, found: hypervisor.DomainXML) -> model.Domain:
        if found.error:
            raise xml.UnparsableXML(found.error)
        live, defined = (
            self._domain_xml.one(text) if text else _NOTHING
            for text in (found.live, found.defined))
        if not (live.links or defined.links):
            return model.Domain(found.uuid, found.name, found.running,
                                live.devices, defined.devices)
        live_links, defined_links = map(self._resolve, (live, defined))
        return model.Domain(
            found.uuid, found.name, found.running, live.devices | live_links,
            defined.devices | defined_links, live_links | defined_links)

    def _resolve(self, named: xml.Named) -> frozenset[str]:
        self._links_in_use |= named.links
        if not named.links <= self._links.keys():
            self._read_functions()
        return frozenset(filter(None, map(self._links.get, named.links)))

    def _read_kernel(self) -> None:
        host = self.last
        live = {d for domain in host.domains.values() for d in domain.live}
        functions = self._kernel.open_functions(explained=live)
        # An mdev has no "enable": only a visible process gives it away.
        mdevs = [uuid for uuid, mdev in host.mdevs.items()
                 if mdev.active and uuid not in live]
        self._keep(
            strays={**dict.fromkeys(functions, kernel.UNSEEN_PROCESS),
                    **self._kernel.processes_holding(functions + mdevs)},
            typeless_vfs=self._kernel.typeless_vfs())
