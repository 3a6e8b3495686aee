# For `promtool test rules`. Each service moves its bytes by ring for 20 minutes.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'tollfree_bytes_total{service="lost", route="ring", direction="in"}', values: 0+6000000x20 120000000+0x80 }
      - { series: 'tollfree_bytes_total{service="lost", route="kernel", direction="in"}', values: 0+0x20 0+6000000x80 }
      - { series: 'tollfree_processes{service="lost", switch="off"}', values: 0+0x100 }
      - { series: 'tollfree_bytes_total{service="idle", route="ring", direction="in"}', values: 0+6000000x20 120000000+0x80 }
      - { series: 'tollfree_bytes_total{service="idle", route="kernel", direction="in"}', values: 0+60x100 }
      - { series: 'tollfree_bytes_total{service="off", route="ring", direction="in"}', values: 0+6000000x20 120000000+0x80 }
      - { series: 'tollfree_bytes_total{service="off", route="kernel", direction="in"}', values: 0+0x20 0+6000000x80 }
      - { series: 'tollfree_processes{service="off", switch="off"}', values: 0+0x20 1+0x80 }
    alert_rule_test:
      - { eval_time: 20m, alertname: TollfreePromotionLost, exp_alerts: [] }
      - eval_time: 45m
        alertname: TollfreePromotionLost
        exp_alerts:
          - exp_labels: { service: lost, severity: warning }
            exp_annotations:
              summary: lost is busy, and its bytes have gone back to the kernel.
              description: Run 'tollfree doctor' on it.
      - eval_time: 90m
        alertname: TollfreeLeftOff
        exp_alerts:
          - exp_labels: { service: "off", switch: "off", severity: info }
            exp_annotations: { summary: off has been switched off for an hour. }
