"""Real nova services and placement in one process, on simulated hosts."""

# First of all: this applies eventlet's patching, where nova wants it.
import nova.tests.functional  # noqa: F401
