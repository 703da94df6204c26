"""Run seeds until enough operations are done, then replay them on stock."""

import argparse
import functools
import itertools

from nova_pci_guard import compat
from tests.sim import script
from tests.soak import machine


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--operations', type=int, default=1000)
    parser.add_argument('--first-seed', type=int, default=1)
    parser.add_argument('--steps', type=int, default=50, help='for each seed')
    parser.add_argument('--no-stock', action='store_true')
    return parser.parse_args()


def main(args, say):
    totals = {'guard': [], 'stock': []}
    for seed in itertools.count(args.first_seed):
        in_placement = seed % 2 == 0 and compat.has_allocation_candidates()
        runs = {'guard': machine.explore(seed, args.steps, in_placement)}
        if not args.no_stock:
            runs['stock'] = machine.replay(
                runs['guard'].steps, in_placement, guarded=False)
        for name, run in runs.items():
            totals[name].append(run)
            say(f'seed {seed}, {name}: {run.performed} operations, '
                f'{run.left_to_operator} left to the operator, '
                f'{run.failure or "no disagreement"}')
        if runs['guard'].failure:
            say(f'  replay({runs["guard"].steps}, {in_placement})')
        if sum(run.performed for run in totals['guard']) >= args.operations:
            break
    for name, runs in totals.items():
        say(f'{name}: {sum(run.performed for run in runs)} operations; '
            f'{sum(bool(run.failure) for run in runs)} of {len(runs)} seeds '
            f'ended in a disagreement')
    return int(any(run.failure for run in totals['guard']))


if __name__ == '__main__':
    script.run(functools.partial(main, parse_args()))
