"""What ``compute_driver = pci_guard.LibvirtDriver`` resolves to."""

from nova_pci_guard.compute.driver import LibvirtDriver

__all__ = ['LibvirtDriver']
