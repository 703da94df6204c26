"""Keep nova's books of GPUs, VFs and vGPUs true to the host."""

__version__ = '0.1.0'
