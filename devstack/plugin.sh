# shellcheck shell=bash source-path=SCRIPTDIR
# Devstack sources this file once for each phase.

NOVA_PCI_GUARD_DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=lib/nova-pci-guard
source "$NOVA_PCI_GUARD_DIR/devstack/lib/nova-pci-guard"

if is_service_enabled nova; then
    case "$1 ${2:-}" in
        "stack install")
            echo_summary "Installing nova-pci-guard"
            setup_develop "$NOVA_PCI_GUARD_DIR"
            ;;
        "stack post-config")
            echo_summary "Configuring nova-pci-guard"
            pci_guard_configure
            ;;
        "stack extra")
            pci_guard_restore_filter
            ;;
        "unstack "*)
            pci_guard_unconfigure "$NOVA_CONF"
            pci_guard_unconfigure "$NOVA_CPU_CONF"
            ;;
        "clean "*)
            pci_guard_unload_sample_mdev
            pip_uninstall nova-pci-guard
            ;;
    esac
fi
