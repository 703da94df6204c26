"""Random operations and faults on real nova, checked by the oracle."""

import tests.sim  # noqa: F401
