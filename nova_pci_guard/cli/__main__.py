import sys

from nova_pci_guard.cli import main

sys.exit(main.main())
