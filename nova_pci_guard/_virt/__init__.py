"""Joined to nova.virt.__path__, the only place nova looks for drivers."""
