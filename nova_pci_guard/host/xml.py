"""Read devices out of libvirt's domain and node device XML."""

from __future__ import annotations

import dataclasses
from typing import Any
import uuid as uuidlib

from lxml import etree

from nova_pci_guard.core import address
from nova_pci_guard.core import model

_DEVICES = etree.XPath(
    'devices/hostdev[@type="pci" or @type="mdev"]'
    ' | devices/interface[@type="hostdev"][not(source/address/@type="usb")]'
    ' | devices/disk[@type="nvme"]'
)
_LINKS = etree.XPath(
    'devices/interface[@type="vdpa"]'
    ' | devices/interface[@type="direct"][source/@mode="passthrough"]'
)


class UnparsableXML(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class Named:
    """What one view of a domain names."""

    devices: frozenset[str] = frozenset()
    # Netdevs and vDPA character devices, which stand for PCI functions.
    links: frozenset[str] = frozenset()


def _parse(text: str) -> Any:
    try:
        return etree.fromstring(
            text.encode(), etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError as exc:
        raise UnparsableXML(str(exc)) from None


def _pci_address(element: Any) -> str:
    return address.join(*(
        int(element.get(part, '0'), 16)
        for part in ('domain', 'bus', 'slot', 'function')))


def _device(element: Any) -> str:
    source = element.find('source/address')
    try:
        if element.get('type') == 'mdev':
            return str(uuidlib.UUID(source.get('uuid')))
        return _pci_address(source)
    except (AttributeError, TypeError, ValueError):
        raise UnparsableXML(
            f'a <{element.tag}> has no valid source address') from None


def _link(element: Any) -> str:
    return str(element.xpath('string(source/@dev)'))


def domain(text: str) -> Named:
    tree = _parse(text)
    return Named(frozenset(map(_device, _DEVICES(tree))),
                 frozenset(map(_link, _LINKS(tree))))


def device_elements(text: str) -> dict[str, str]:
    """Device or link -> the element of a domain that names it."""
    tree = _parse(text)
    found = [(_device(element), element) for element in _DEVICES(tree)]
    found += [(_link(element), element) for element in _LINKS(tree)]
    return {name: etree.tostring(element, encoding='unicode')
            for name, element in found}


@dataclasses.dataclass(frozen=True)
class Link:
    name: str
    # None for a netdev that no PCI function backs.
    address: str | None


def function_or_link(text: str) -> model.Function | Link:
    tree = _parse(text)
    pci = tree.find('capability[@type="pci"]')
    if pci is None:
        name = tree.xpath('string(capability/interface | capability/chardev)')
        return Link(str(name), address.parse(tree.findtext('parent', '')))
    found = address.parse(tree.findtext('name', ''))
    if found is None:
        raise UnparsableXML('a PCI node device has no address')
    group = pci.xpath('string(iommuGroup/@number)')
    return model.Function(
        found, _id(pci, 'vendor'), _id(pci, 'product'), _pf(tree),
        int(group) if group else None)


def _id(pci: Any, tag: str) -> str:
    return f'{int(pci.xpath(f"string({tag}/@id)") or "0", 16):04x}'


def _pf(tree: Any) -> str | None:
    element = tree.find('.//capability[@type="phys_function"]/address')
    return None if element is None else _pci_address(element)


def mdev(text: str) -> model.Mdev:
    tree = _parse(text)
    name = tree.findtext('name', '')
    # Before libvirt 7.3 only the name carries the UUID.
    spelled = tree.findtext('capability/uuid') or name[5:41].replace('_', '')
    return model.Mdev(
        str(uuidlib.UUID(spelled)), name, tree.findtext('parent', ''),
        str(tree.xpath('string(capability/type/@id)')))


def parent(text: str) -> model.Parent:
    tree = _parse(text)
    room = {
        element.get('id'): int(element.findtext('availableInstances', '0'))
        for element in tree.iterfind('.//capability[@type="mdev_types"]/type')
    }
    return model.Parent(tree.findtext('name', ''), room, _pf(tree))
