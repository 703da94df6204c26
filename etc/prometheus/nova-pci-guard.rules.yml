# Sample alerts for the textfile that [pci_guard] metrics_file names. The
# delays suit nova's default of one audit a minute.
groups:
  - name: nova-pci-guard
    rules:
      - alert: NovaPciGuardFinding
        # The guard mends most findings within three audits.
        expr: nova_pci_guard_findings{severity="fault", code!="source-unreadable"} > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has {{ $labels.code }} findings. Run nova-pci-guard audit there."

      - alert: NovaPciGuardDeviceConflict
        expr: nova_pci_guard_findings{code="device-conflict"} > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "A server's device on {{ $labels.instance }} has another holder. Run nova-pci-guard audit there."

      - alert: NovaPciGuardNotScanning
        # The file outlives nova-compute, so this also fires if that stops.
        expr: time() - nova_pci_guard_last_good_scan_timestamp_seconds > 600
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The guard on {{ $labels.instance }} has no recent complete audit. Run nova-pci-guard check there."

      - alert: NovaPciGuardRepairFailing
        expr: increase(nova_pci_guard_repair_failures_total[15m]) > 2
        labels:
          severity: warning
        annotations:
          summary: "Repairs of {{ $labels.code }} fail on {{ $labels.instance }}. nova-compute's log has the cause."

      - alert: NovaPciGuardErrors
        expr: increase(nova_pci_guard_errors_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The guard on {{ $labels.instance }} fell back to stock nova. nova-compute's log has the traceback."
