"""The Hypothesis state machine, and a replay of the steps that it chose."""

import contextlib
import dataclasses

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from tests.soak import world as worlds


@dataclasses.dataclass
class Run:
    pci_in_placement: bool
    steps: list = dataclasses.field(default_factory=list)
    performed: int = 0
    failure: str = ''


@contextlib.contextmanager
def opened(run, guarded):
    world = worlds.World()
    world.guarded, world.pci_in_placement = guarded, run.pci_in_placement
    # The world checks this itself, and knows which errors were injected.
    world.expects_own_errors = True
    world.setUp()
    try:
        world.open()
        yield world
    finally:
        while world._cleanups:
            cleanup, args, kwargs = world._cleanups.pop()
            cleanup(*args, **kwargs)


def attempt(world, run, step):
    run.steps.append(step)
    world.last_operation = step[0]
    try:
        world.perform(step)
    except Exception as exc:
        run.failure = f'{world.last_operation}: {type(exc).__name__}: {exc}'
    run.performed = world.performed


def replay(steps, pci_in_placement, guarded=True):
    run = Run(pci_in_placement)
    with opened(run, guarded) as world:
        for step in steps:
            if not run.failure:
                attempt(world, run, step)
    return run


def explore(seed, steps, pci_in_placement):
    """One run of the state machine, which stops acting at a disagreement."""
    runs = []

    class Operations(stateful.RuleBasedStateMachine):

        def __init__(self):
            super().__init__()
            self.run, self.world = Run(pci_in_placement), None
            self.resources = contextlib.ExitStack()
            runs.append(self.run)

        def take(self, *step):
            # Hypothesis begins with its simplest example, whatever the seed.
            if len(runs) == 2 and not self.run.failure:
                self.world = self.world or self.resources.enter_context(
                    opened(self.run, guarded=True))
                attempt(self.world, self.run, step)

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

        def teardown(self):
            self.resources.close()

    stateful.run_state_machine_as_test(
        hypothesis.seed(seed)(Operations),
        settings=hypothesis.settings(
            max_examples=2, stateful_step_count=steps, deadline=None,
            database=None, phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck)))
    return runs[1]
