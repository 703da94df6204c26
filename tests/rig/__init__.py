"""An emulated compute host: real kernel, libvirt and nova-compute."""

import unittest


def load_tests(*args: object) -> unittest.TestSuite:
    """Keep test discovery out: the rig has dependencies of its own."""
    return unittest.TestSuite()
