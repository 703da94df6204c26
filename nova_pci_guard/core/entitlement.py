"""Which of a server's rows answer its requests, and which are surplus."""

from __future__ import annotations

from typing import Callable
from typing import Collection
from typing import Iterable
from typing import Sequence

from nova_pci_guard.core import model


def for_flavor(
    requests: Sequence[model.Request],
    rows: Iterable[model.Row],
    preferred: Collection[str] = (),
    preferred_first: bool = False,
) -> dict[str, model.Request]:
    """Address -> the flavor's request that the device answers.

    A row answers the request whose id it carries. One whose id the server no
    longer knows may stand in, if it is the right product.

    :param preferred: devices that the guest has now, which win a tie.
    :param preferred_first: they win even over a row with the right id.
    """
    known = {request.id for request in requests}
    ranked = sorted(
        rows, key=lambda row: (row.address not in preferred, row.address))
    wanted = [request for request in requests if not request.for_port]
    missing = [request.count for request in wanted]
    chosen: dict[str, model.Request] = {}

    def labelled(request: model.Request, row: model.Row) -> bool:
        if row.server is None or row.request_id != request.id:
            return False
        # Without ids, only the product tells two aliases apart.
        return request.id is not None or request.accepts(row)

    def stands_in(request: model.Request, row: model.Row) -> bool:
        unlabelled = row.request_id is None or row.request_id not in known
        return unlabelled and request.accepts(row)

    def fill(
        pool: list[model.Row],
        answers: Callable[[model.Request, model.Row], bool],
    ) -> None:
        for index, request in enumerate(wanted):
            for row in pool:
                if (missing[index] and row.address not in chosen
                        and answers(request, row)):
                    chosen[row.address] = request
                    missing[index] -= 1

    in_guest = [row for row in ranked if row.address in preferred]
    for pool in (in_guest, ranked) if preferred_first else (ranked,):
        fill(pool, labelled)
        fill(pool, stands_in)
    return chosen


def for_ports(
    server: model.Server,
    rows: Sequence[model.Row],
    in_guest: Collection[str],
) -> tuple[dict[str, model.Request], list[model.Request]]:
    """Address -> port request, and the requests that no port needs."""
    ports = {port.id: port for port in server.ports or ()}
    chosen: dict[str, model.Request] = {}
    stale = []
    by_port: dict[str, list[model.Request]] = {}
    for request in server.requests:
        if not request.for_port:
            continue
        if server.ports is None or request.port is None:
            # Nothing can be shown to be surplus, so it all stays.
            chosen.update((row.address, request) for row in rows
                          if row.server and row.request_id == request.id)
        elif request.port in ports:
            by_port.setdefault(request.port, []).append(request)
        else:
            stale.append(request)

    for port_id, requests in by_port.items():
        row = _row_of(ports[port_id], requests, rows, in_guest)
        # A failed attach that was retried leaves two requests for one port.
        live = next((r for r in requests if row and r.id == row.request_id),
                    requests[-1])
        stale += [request for request in requests if request is not live]
        if row:
            chosen[row.address] = live
    return chosen, stale


def _row_of(
    port: model.Port,
    requests: list[model.Request],
    rows: Sequence[model.Row],
    in_guest: Collection[str],
) -> model.Row | None:
    bound = port.address if port.bound_here else None
    ids = {request.id for request in requests}
    return min(
        (row for row in rows if row.address == bound or row.request_id in ids),
        key=lambda row: (
            row.address not in in_guest, row.address != bound, row.address),
        default=None,
    )
