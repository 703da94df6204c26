"""Run the devstack plugin's phases, and load the nova.conf that results.

Devstack's functions are stand-ins. Set DEVSTACK_DIR to a devstack checkout
to use its own ini functions instead.
"""

from __future__ import annotations

import json
import os
import pathlib
import subprocess
import sys
import tempfile
import unittest

from oslo_config import cfg

CHECKOUT = pathlib.Path(__file__).resolve().parents[2]

NOVA_CONF = """\
[DEFAULT]
compute_driver = libvirt.LibvirtDriver

[filter_scheduler]
enabled_filters = ComputeFilter,SameHostFilter
"""

DEVSTACK = r"""
set -o errexit
NOVA_CONF=$PWD/nova.conf
NOVA_CPU_CONF=$PWD/nova-cpu.conf
: "${VIRT_DRIVER:=libvirt}" "${SERVICES:=nova n-sch n-cpu}" "${FAILING:=}"

for name in async_wait define_plugin pip_uninstall restart_service \
        setup_develop sudo warn; do
    eval "$name() { echo $name \"\$*\" >> calls; [[ \$* != \$FAILING ]]; }"
done
echo_summary() { :; }
mdevctl() { echo "some-uuid mtty mtty-1 auto"; }
die() { echo "${*:2}" >&2; exit 1; }
trueorfalse() { echo "${!2:-$1}"; }
is_service_enabled() { [[ " $SERVICES " == *" $1 "* ]]; }

# _ini FILE SECTION OPTION PROGRAM: awk, with "hit" set on the option's lines.
_ini() {
    awk -v header="[$2]" -v option="$3" '
        /^\[/ { inside = $0 == header }
        { hit = inside && $1 == option }'"$4" "$1"
}
iniget() { _ini "$@" 'hit { sub(/^[^=]*= */, ""); print }'; }
iniget_multiline() { iniget "$@" | xargs; }
ini_has_option() { [[ -n $(iniget "$@") ]]; }
inidelete() { _ini "$@" '!hit' > edited; mv edited "$1"; }
iniset() { iniset_multiline "$@"; }
iniset_multiline() {
    inidelete "$1" "$2" "$3"
    printf '[%s]\n' "$2" >> "$1"
    printf "$3 = %s\n" "${@:4}" >> "$1"
}
if [[ -n ${DEVSTACK_DIR:-} ]]; then
    source "$DEVSTACK_DIR/inc/ini-config"
fi

source "$1/devstack/settings"
for phase in "${@:2}"; do
    source "$1/devstack/plugin.sh" $phase
done
"""

# In a process of its own, because nova's configuration is global.
LOAD_IN_NOVA = """
import json
import nova.conf
from nova import config, objects
objects.register_all()
config.parse_args(['nova', '--config-file', 'nova.conf'],
                  configure_db=False, init_rpc=False)
from nova.scheduler import filters
from oslo_utils import importutils
conf = nova.conf.CONF
driver = importutils.import_class('nova.virt.' + conf.compute_driver)
available = filters.HostFilterHandler().get_matching_classes(
    conf.filter_scheduler.available_filters)
packages = {c.__name__: c.__module__.split('.')[0] for c in available}
print(json.dumps({
    'driver': driver.__module__.split('.')[0],
    'filters': [[packages[name], name]
                for name in conf.filter_scheduler.enabled_filters],
}))
"""

STACK = ('stack pre-install', 'stack install', 'stack post-config',
         'stack extra', 'stack test-config')
STOCK_FILTERS = [['nova', 'ComputeFilter'], ['nova', 'SameHostFilter']]


class DevstackPluginTest(unittest.TestCase):

    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = pathlib.Path(directory.name)
        self.conf = self.directory / 'nova.conf'
        self.conf.write_text(NOVA_CONF)

    def attempt(self, *phases, **variables):
        return subprocess.run(
            ['bash', '-c', DEVSTACK, 'devstack', str(CHECKOUT), *phases],
            cwd=self.directory, env={**os.environ, **variables},
            capture_output=True, text=True)

    def run_phases(self, *phases, **variables):
        result = self.attempt(*phases, **variables)
        self.assertEqual((0, ''), (result.returncode, result.stderr))

    def calls(self):
        return (self.directory / 'calls').read_text().splitlines()

    def values(self, section, option, name='nova.conf'):
        sections = {}
        cfg.ConfigParser(str(self.directory / name), sections).parse()
        return sections.get(section, {}).get(option, [])

    def load_in_nova(self):
        result = subprocess.run(
            [sys.executable, '-c', LOAD_IN_NOVA], cwd=self.directory,
            capture_output=True, text=True)
        self.assertEqual(0, result.returncode, result.stderr)
        return json.loads(result.stdout)

    def test_nova_loads_the_driver_and_the_filter(self):
        self.run_phases(*STACK)

        self.assertIn(f'setup_develop {CHECKOUT}', self.calls())
        self.assertEqual(
            {'driver': 'nova_pci_guard',
             'filters': [*STOCK_FILTERS,
                         ['nova_pci_guard', 'PciGuardFilter']]},
            self.load_in_nova())

    def test_nova_is_stock_again_after_unstack(self):
        self.run_phases(*STACK)
        (self.directory / 'nova-cpu.conf').write_text(self.conf.read_text())

        self.run_phases('unstack', 'unstack')

        self.assertEqual({'driver': 'nova', 'filters': STOCK_FILTERS},
                         self.load_in_nova())
        for name in ('nova.conf', 'nova-cpu.conf'):
            self.assertEqual([], self.values('DEFAULT', 'config_source', name))
            self.assertEqual(
                ['nova.scheduler.filters.all_filters'],
                self.values('filter_scheduler', 'available_filters', name))

    def test_a_second_run_adds_nothing_and_restarts_nothing(self):
        self.run_phases(*STACK, *STACK)

        self.assertEqual(['pci_guard'],
                         self.values('DEFAULT', 'config_source'))
        self.assertEqual(
            ['ComputeFilter,SameHostFilter,PciGuardFilter'],
            self.values('filter_scheduler', 'enabled_filters'))
        self.assertEqual(
            ['nova.scheduler.filters.all_filters',
             'nova_pci_guard.scheduler.PciGuardFilter'],
            self.values('filter_scheduler', 'available_filters'))
        self.assertNotIn('restart_service', ' '.join(self.calls()))

    def test_other_plugins_sources_and_filters_are_kept(self):
        self.conf.write_text(
            NOVA_CONF.replace('[DEFAULT]', '[DEFAULT]\nconfig_source = vault')
            + 'available_filters = a.Filter\navailable_filters = b.Filter\n')

        self.run_phases(*STACK)
        self.assertEqual(['vault,pci_guard'],
                         self.values('DEFAULT', 'config_source'))
        self.assertEqual(
            ['a.Filter', 'b.Filter',
             'nova_pci_guard.scheduler.PciGuardFilter'],
            self.values('filter_scheduler', 'available_filters'))

        self.run_phases('unstack')
        self.assertEqual(['vault'], self.values('DEFAULT', 'config_source'))
        self.assertEqual(['a.Filter', 'b.Filter'],
                         self.values('filter_scheduler', 'available_filters'))

    def test_the_filter_returns_when_local_conf_replaces_the_list(self):
        self.run_phases('stack post-config')
        self.conf.write_text(self.conf.read_text().replace(
            'SameHostFilter,PciGuardFilter', 'NUMATopologyFilter'))

        self.run_phases('stack extra')

        self.assertEqual(
            ['ComputeFilter,NUMATopologyFilter,PciGuardFilter'],
            self.values('filter_scheduler', 'enabled_filters'))
        self.assertIn('restart_service devstack@n-sch.service', self.calls())

    def test_a_compute_node_gets_only_the_driver(self):
        self.run_phases(*STACK, SERVICES='nova n-cpu',
                        NOVA_PCI_GUARD_MODE='observe')

        self.assertEqual(['pci_guard.LibvirtDriver'],
                         self.values('DEFAULT', 'compute_driver'))
        self.assertEqual(['observe'], self.values('pci_guard', 'mode'))
        self.assertNotIn('PciGuardFilter', self.conf.read_text())

    def test_a_controller_gets_only_the_filter(self):
        self.run_phases(*STACK, SERVICES='nova n-sch', VIRT_DRIVER='fake')

        self.assertEqual(['libvirt.LibvirtDriver'],
                         self.values('DEFAULT', 'compute_driver'))
        self.assertIn('PciGuardFilter', self.conf.read_text())

    def test_a_node_without_nova_is_left_alone(self):
        self.run_phases(*STACK, 'unstack', 'clean', SERVICES='c-vol')

        self.assertEqual(NOVA_CONF, self.conf.read_text())
        self.assertEqual(['define_plugin nova-pci-guard'], self.calls())

    def test_the_sample_mdev_is_offered_and_cleaned_up(self):
        self.run_phases(*STACK, 'unstack', 'clean',
                        NOVA_PCI_GUARD_SAMPLE_MDEV='True')

        self.assertEqual(['mtty-1'],
                         self.values('devices', 'enabled_mdev_types'))
        self.assertEqual(['mtty_mtty'],
                         self.values('mdev_mtty-1', 'device_addresses'))
        self.assertEqual(
            ['sudo modprobe mtty',
             'sudo mdevctl undefine --uuid some-uuid',
             'sudo modprobe --remove mtty',
             'pip_uninstall nova-pci-guard'],
            self.calls()[-4:])

    def test_no_module_is_touched_unless_asked(self):
        self.run_phases(*STACK, 'unstack', 'clean')

        self.assertNotIn('sudo', ' '.join(self.calls()))

    def test_a_bad_setting_stops_the_stack_and_names_the_remedy(self):
        for remedy, variables in {
            'VIRT_DRIVER=libvirt': {'VIRT_DRIVER': 'fake'},
            'enforce or observe': {'NOVA_PCI_GUARD_MODE': 'on'},
            'NOVA_COMPILE_MDEV_SAMPLES=True': {
                'NOVA_PCI_GUARD_SAMPLE_MDEV': 'True',
                'FAILING': 'modprobe mtty'},
        }.items():
            with self.subTest(remedy):
                result = self.attempt(*STACK, **variables)
                self.assertEqual(1, result.returncode)
                self.assertIn(remedy, result.stderr)
