---
features:
  - |
    ``pci_guard.LibvirtDriver`` withholds PCI devices that something holds,
    gives each guest exactly its devices, keeps vGPU capacity true, cleans up
    idle mdevs, and repairs what failed operations leave.
  - |
    ``PciGuardFilter`` replaces ``PciPassthroughFilter``.
  - |
    The ``nova-pci-guard`` command shows who holds every device, and can take
    one out of scheduling.
