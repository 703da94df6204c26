# promtool test rules nova-pci-guard.rules.test.yml
rule_files:
  - nova-pci-guard.rules.yml

tests:
  - name: a healthy host, with notices and a finding that is soon repaired
    interval: 1m
    input_series:
      - series: nova_pci_guard_findings{instance="h1", code="mdev-idle", severity="notice"}
        values: 2x30
      - series: nova_pci_guard_findings{instance="h1", code="pci-surplus", severity="fault"}
        values: 0x26 1x3
      - series: nova_pci_guard_last_good_scan_timestamp_seconds{instance="h1"}
        values: 0+60x30
      - series: nova_pci_guard_repair_failures_total{instance="h1", code="pci-surplus"}
        values: 0x20 1x9
      - series: nova_pci_guard_errors_total{instance="h1"}
        values: 0x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples: []

  - name: a host with every kind of trouble
    interval: 1m
    input_series:
      - series: nova_pci_guard_findings{instance="h1", code="device-conflict", severity="fault"}
        values: 1x30
      - series: nova_pci_guard_last_good_scan_timestamp_seconds{instance="h1"}
        values: 60x30
      - series: nova_pci_guard_repair_failures_total{instance="h1", code="pci-surplus"}
        values: 0+1x30
      - series: nova_pci_guard_errors_total{instance="h1"}
        values: 0x20 1x9
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="NovaPciGuardFinding"}', value: 1}
          - {labels: '{alertname="NovaPciGuardDeviceConflict"}', value: 1}
          - {labels: '{alertname="NovaPciGuardNotScanning"}', value: 1}
          - {labels: '{alertname="NovaPciGuardRepairFailing"}', value: 1}
          - {labels: '{alertname="NovaPciGuardErrors"}', value: 1}
