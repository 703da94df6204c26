"""The [pci_guard] options."""

from __future__ import annotations

from oslo_config import cfg
from oslo_config import types

from nova_pci_guard.core import findings
from nova_pci_guard.core import model

GROUP = 'pci_guard'

_COMPUTE_OPTS = [
    cfg.StrOpt(
        'mode',
        default='enforce',
        choices=[
            ('enforce', 'Withhold, reserve, repair and clean up.'),
            ('observe', 'Report the same findings and change nothing.'),
        ],
        help='Whether the guard acts on what it finds.',
    ),
    cfg.StrOpt(
        'mdev_cleanup',
        default='owned',
        choices=[
            ('owned', 'Those that the guard created.'),
            ('all', 'Also any of the configured type on a parent that '
                    'nova offers, whoever created it.'),
            ('off', 'None.'),
        ],
        help='Which idle mediated devices are removed.',
    ),
    cfg.IntOpt(
        'mdev_idle_seconds',
        default=300,
        min=0,
        help='How long a mediated device stays idle before it is removed.',
    ),
    cfg.Opt(
        'mdev_card_limits',
        type=types.Dict(types.Integer(min=1)),
        default={},
        sample_default='',
        help='How many mediated devices of a type one SR-IOV card holds, as '
             'in "nvidia-699:4,nvidia-700:2". Needed only where the GPU '
             'driver does not state the limit; it overrides a stated one.',
    ),
    cfg.ListOpt(
        'ignore',
        default=[],
        item_type=types.String(choices=[code.value for code in findings.Code]),
        help='Finding codes to report but never act on.',
    ),
    cfg.IntOpt(
        'max_repairs_per_pass',
        default=32,
        min=1,
        help='The most repairs that one periodic pass makes.',
    ),
    cfg.StrOpt(
        'metrics_file',
        regex=r'^(/.*\.prom)?$',
        help='Where to write metrics for the textfile collector of the '
             'Prometheus node exporter: an absolute path that ends in .prom, '
             'in a directory that nova can write. Unset, none are written.',
    ),
]

_SCHEDULER_OPTS = [
    cfg.IntOpt(
        'report_max_age',
        default=600,
        min=1,
        help="Seconds after which a compute's report counts as stale. Keep "
             "it well above the computes' update_resources_interval.",
    ),
    cfg.BoolOpt(
        'reject_unreliable_reports',
        default=False,
        help='Keep requests for devices off hosts whose report is stale, '
             'degraded, garbled or of a newer version. Hosts that publish no '
             'report, and requests without devices, are never affected.',
    ),
]


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    return [(GROUP, [*_COMPUTE_OPTS, *_SCHEDULER_OPTS])]


def register(conf: cfg.ConfigOpts) -> None:
    for group, opts in list_opts():
        conf.register_opts(opts, group=group)


def validate(conf: cfg.ConfigOpts) -> None:
    """Raise now, naming the option: oslo.config parses on first use."""
    for group, opts in list_opts():
        for opt in opts:
            getattr(conf[group], opt.dest)


def policy(conf: cfg.ConfigOpts) -> model.Policy:
    options = conf[GROUP]
    return model.Policy(
        enforce=options.mode == 'enforce',
        mdev_cleanup=options.mdev_cleanup,
        card_limits=options.mdev_card_limits,
        ignore=frozenset(findings.Code(code) for code in options.ignore),
    )
