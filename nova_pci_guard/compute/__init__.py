"""Thin adapters between nova-compute and the core."""
