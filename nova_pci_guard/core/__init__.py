"""Frozen data and pure decisions. Imports neither nova nor libvirt."""
