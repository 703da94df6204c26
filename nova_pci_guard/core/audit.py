"""Compare the host with nova's books."""

from __future__ import annotations

import dataclasses
from typing import Collection

from nova_pci_guard.core import findings
from nova_pci_guard.core import holds
from nova_pci_guard.core import ledger
from nova_pci_guard.core import model
from nova_pci_guard.core import vgpus


def compare(
    host: model.Host,
    books: model.Books,
    policy: model.Policy,
    leased: Collection[str] = (),
) -> list[findings.Finding]:
    """Every finding.

    :param leased: mdevs that operations in progress are counting on.
    """
    return [
        *holds.find(host, books.rows, policy),
        *disagreements(host, books, policy, leased),
        *unreadable(host, books),
    ]


def disagreements(
    host: model.Host,
    books: model.Books,
    policy: model.Policy,
    leased: Collection[str] = (),
) -> list[findings.Finding]:
    """The findings that need all the books, not the rows alone."""
    found = list(ledger.find(host, books))
    if 'placement' not in books.errors:
        found += vgpus.find(host, books, policy, leased)
    if host.errors or books.errors:
        # Unknown is not free.
        return [dataclasses.replace(f, repairable=False) for f in found]
    return found


def unreadable(host: model.Host, books: model.Books) -> list[findings.Finding]:
    return [
        findings.Finding(findings.Code.SOURCE_UNREADABLE, source, cause)
        for source, cause in sorted({**host.errors, **books.errors}.items())
    ]
