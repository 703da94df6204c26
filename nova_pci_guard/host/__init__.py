"""Libvirt, sysfs, procfs and the state file. A failed read is never empty."""
