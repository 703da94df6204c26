#!/bin/bash
# nova/: the emulated host's /usr/local, with the nova that is installed in
# the virtual environment $1, so that both ends of the RPC run the same code.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

venv=$1
tree=nova/tree
site=$tree/lib/python3.11/dist-packages
mkdir -p "$site" "$tree"/{bin,etc}
# The guard comes from its wheel, and libvirt's binding from Debian.
tar -c -C "$venv/lib/python3.11/site-packages" \
    --exclude='./*nova_pci_guard*' --exclude='./libvirt*' \
    --exclude=./nova/tests . | tar -x -C "$site"
# Compiling under emulation would take minutes. A few packages ship files
# that are not meant to compile.
"$venv/bin/python" -m compileall -qq -j0 -x '/tests?/' "$site" || true

for script in nova-compute nova-rootwrap privsep-helper; do
    sed '1c #!/usr/bin/python3' "$venv/bin/$script" > "$tree/bin/$script"
    chmod +x "$tree/bin/$script"
done
cp -r "$venv/etc/nova" "$tree/etc"

mke2fs -q -t ext4 -d "$tree" nova/local.img 2G
rm -r "$tree"
