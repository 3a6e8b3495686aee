# Example alerts for the output of `tollfree stat --all --prometheus`.
groups:
  - name: tollfree
    rules:
      - record: service:tollfree_ring_share:rate5m
        expr: |
          sum without (route, direction) (rate(tollfree_bytes_total{route="ring", service!=""}[5m]))
            / (sum without (route, direction) (rate(tollfree_bytes_total{service!=""}[5m])) > 10000)

      - alert: TollfreePromotionLost
        # A service that was switched off on purpose has the next alert instead.
        expr: |
          service:tollfree_ring_share:rate5m < 0.1
            and max_over_time(service:tollfree_ring_share:rate5m[1d]) > 0.5
            unless ignoring (switch) tollfree_processes{switch="off"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.service }} is busy, and its bytes have gone back to the kernel."
          description: "Run 'tollfree doctor' on it."

      - alert: TollfreeLeftOff
        expr: tollfree_processes{switch="off"} > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.service }} has been switched off for an hour."
