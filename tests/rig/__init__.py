"""An emulated compute host: real kernel, libvirt and nova-compute."""
