# Alert rules for Prometheus's `rule_files`. The threshold for latency suits a chat service: set your own.
groups:
  - name: lockstep
    rules:
      # The other rules need a replica's metrics. These find it by those that it had, whatever its job is called.
      - alert: LockstepReplicaDown
        expr: up == 0 and last_over_time(lockstep_ready[7d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} no longer answers. Check its node, and whether it ran out of memory."

      # One that has never answered is known only by its job, which the Helm chart names so. It may be downloading.
      - alert: LockstepReplicaDoesNotStart
        expr: up{job=~".*lockstep.*"} == 0 unless last_over_time(lockstep_ready[7d])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not answered in its first half hour. Check its download and its log."

      # A pod that is gone, or has no node, is no target. This also fires for an hour after an uninstall.
      - alert: LockstepNoReplicaReady
        expr: >-
          max by (namespace, job) (max_over_time(lockstep_ready[1h])) == 1
          unless on (namespace, job) lockstep_ready == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.job }} takes requests."

      - alert: LockstepNotReady
        expr: lockstep_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has taken no requests for ten minutes. Its log says why."

      - alert: LockstepStranded
        expr: lockstep_stranded == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot load its weights again. Its /health says why, and what mends it."

      - alert: LockstepStalled
        expr: lockstep_running_sequences + lockstep_waiting_requests > 0 and rate(lockstep_steps_total[2m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has work but finishes no step: its workers or its readers are stuck."

      - alert: LockstepWorkersKeepRestarting
        expr: increase(lockstep_worker_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.instance }} keep failing. Check its memory and its GPUs."

      - alert: LockstepRequestsFail
        expr: >-
          sum without (outcome) (rate(lockstep_requests_total{outcome=~"failed|unavailable"}[5m]))
          / sum without (outcome) (rate(lockstep_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails or turns away {{ $value | humanizePercentage }} of its requests."

      - alert: LockstepAdapterLost
        expr: lockstep_lost_adapters > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot load {{ $value }} of its adapters again. Its log says why."

      - alert: LockstepStaleFile
        expr: lockstep_stale_file == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a changed {{ $labels.flag }}, and keeps the old one."

      - alert: LockstepPaused
        expr: lockstep_paused == 1 and lockstep_waiting_requests > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A pause holds requests on {{ $labels.instance }}. If its trainer has gone, call /resume."

      - alert: LockstepKVCacheFull
        expr: lockstep_kv_used_blocks / lockstep_kv_blocks > 0.9 and lockstep_waiting_requests > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for KV blocks on {{ $labels.instance }}. Add a replica or raise --kv-cache-tokens."

      - alert: LockstepSlowFirstToken
        expr: histogram_quantile(0.95, rate(lockstep_time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits over 5 s for its first token on {{ $labels.instance }}."
