"""The Hypothesis state machine, and a replay of the steps that it chose."""

import dataclasses
import unittest

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from tests.soak import world as worlds


@dataclasses.dataclass
class Run:
    pci_in_placement: bool
    steps: list = dataclasses.field(default_factory=list)
    performed: int = 0
    left_to_operator: int = 0
    failure: str = ''


def in_world(run, guarded, work):
    class Case(worlds.World):
        pci_in_placement = run.pci_in_placement

        def runTest(self):
            work(self)

    Case.guarded = guarded
    result = unittest.TestResult()
    Case('runTest').run(result)
    for _, trace in result.errors + result.failures:
        raise RuntimeError(f'the harness failed:\n{trace}')
    return run


def attempt(world, run, step):
    if run.failure:
        return
    run.steps.append(step)
    world.last_operation = step[0]
    try:
        world.perform(step)
    except Exception as exc:
        run.failure = f'{world.last_operation}: {type(exc).__name__}: {exc}'
    run.performed = world.performed
    run.left_to_operator = world.left_to_operator


def replay(steps, pci_in_placement, guarded=True):
    run = Run(pci_in_placement)

    def work(world):
        for step in steps:
            attempt(world, run, step)
    return in_world(run, guarded, work)


def explore(seed, steps, pci_in_placement):
    """One run of the state machine, which stops acting at a disagreement."""
    run = Run(pci_in_placement)
    return in_world(run, True, lambda world: _drive(world, run, seed, steps))


def _drive(world, run, seed, steps):
    examples = []

    class Operations(stateful.RuleBasedStateMachine):

        def __init__(self):
            super().__init__()
            examples.append(self)

        def take(self, *step):
            # Hypothesis begins with its simplest example, whatever the seed.
            if len(examples) == 2:
                attempt(world, run, step)

        # One rule, since Hypothesis switches rules off at random, and a run
        # without boots or operations would test nothing.
        @stateful.rule(
            kind=st.sampled_from(
                ['operate'] * 12 + ['boot'] * 4 + ['foreign', 'restart']),
            random=st.randoms(use_true_random=True))
        def step(self, kind, random):
            index = random.randrange(12)
            flavor = random.choice(sorted(worlds.FLAVORS))
            flag = random.random() < 0.5
            fault = random.choice(worlds.FAULTS) if (
                random.random() < 0.5) else None
            self.take(kind, *{
                'operate': (index, random.randrange(10000), flavor, fault),
                'boot': (flavor, flag, fault),
                'foreign': (index, random.choice(['gpus', 'vfs', 'mdev'])),
                'restart': (index, flag),
            }[kind])

    stateful.run_state_machine_as_test(
        hypothesis.seed(seed)(Operations),
        settings=hypothesis.settings(
            max_examples=2, stateful_step_count=steps, deadline=None,
            database=None, phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck)))
