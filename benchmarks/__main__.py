"""usage: python -m benchmarks [filter] [pass] [compute]"""

import logging
import os
import platform
import sys

from nova import config
from nova import objects
from nova import version

objects.register_all()
config.parse_args([], default_config_files=[], configure_db=False,
                  init_rpc=False)
logging.disable(logging.WARNING)

from benchmarks import compute  # noqa: E402
from benchmarks import scheduling  # noqa: E402

PARTS = {'filter': scheduling.filters, 'pass': scheduling.whole_pass,
         'compute': compute.run}

if not PARTS.keys() >= set(sys.argv[1:]):
    sys.exit(__doc__)
print(f'nova {version.version_string()}, Python {platform.python_version()}, '
      f'{platform.machine()}, {os.cpu_count()} CPUs. Times are CPU time.')
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
