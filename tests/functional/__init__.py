import tests.sim  # noqa: F401
