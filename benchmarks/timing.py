from __future__ import annotations

import gc
import time
from typing import Any
from typing import Callable


def cpu_seconds(
    work: Callable[[Any], object],
    prepare: Callable[[], Any] = lambda: None,
    repeat: int = 5,
) -> float:
    """The least CPU time of several runs, each on freshly prepared input."""
    times = []
    for _ in range(repeat):
        prepared = prepare()
        # Else a collection of the whole fleet lands on one side by chance.
        gc.collect()
        gc.freeze()
        started = time.process_time()
        work(prepared)
        times.append(time.process_time() - started)
        gc.unfreeze()
    return min(times)


def show(
    what: str, stock: float, guard: float, target: float | None = None,
    note: str = '',
) -> None:
    ratio = guard / stock
    verdict = '' if target is None else (
        f'<= {target:g} {"met" if ratio <= target else "MISSED"}')
    print(f'{what:42} {stock * 1000:9.1f} {guard * 1000:8.1f} {ratio:7.4f}  '
          f'{verdict:14} {note}'.rstrip(), flush=True)


def heading(title: str, left: str = 'stock', right: str = 'guard') -> None:
    print(f'\n{title:42} {left + " ms":>9} {right + " ms":>8} {"ratio":>7}  '
          f'target', flush=True)
