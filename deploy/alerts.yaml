# Prometheus rules for one cluster. Scrape each proxy's /metrics with the read-only token.
groups:
  - name: lockstep
    rules:
      - alert: LockstepTakesNoWrites
        expr: absent(lockstep_writable == 1) or lockstep_paused == 1
        for: 30s
        labels: { severity: critical }
        annotations: { summary: 'Applications cannot write. Run "lockstep status".' }
      - alert: LockstepHasOneCopy
        expr: sum by (instance) (lockstep_node_state{state="active"}) < 2
        for: 1m
        labels: { severity: critical }
        annotations: { summary: 'New commits are on one node only. Run "lockstep status".' }
      - alert: LockstepHasNoStandby
        expr: lockstep_lacks_standby == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: 'No proxy is ready to take over. Run "lockstep proxies".' }
      - alert: LockstepNodeOut
        expr: lockstep_node_state{state=~"failed|syncing|lagging"} == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: 'Node {{ $labels.node }} is {{ $labels.state }}. Run "lockstep status".' }
      - alert: LockstepFailover
        expr: increase(lockstep_failovers_total[10m]) > 0
        labels: { severity: warning }
        annotations: { summary: 'The lead was lost. Run "lockstep events".' }
      - alert: LockstepNodesDiffer
        expr: lockstep_verify_differences > 0
        labels: { severity: critical }
        annotations: { summary: 'A node differs from the lead. Run "lockstep verify".' }
      - alert: LockstepSlowCommits
        expr: histogram_quantile(0.99, rate(lockstep_commit_wait_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Commits wait over half a second for the followers or the journal." }
      - alert: LockstepPoolsFull
        expr: lockstep_clients_waiting > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: 'Clients wait for connections. Run "lockstep clients".' }
      - alert: LockstepIdRollback
        expr: lockstep_id_counters_refused > 0
        labels: { severity: critical }
        annotations: { summary: 'An ID counter was rolled back. Run "lockstep ids repair".' }
      - alert: LockstepConsumerStuck
        expr: lockstep_consumer_failed == 1 or lockstep_consumer_behind_records > 100000
        for: 5m
        labels: { severity: warning }
        annotations: { summary: 'The consumer {{ $labels.consumer }} is stuck. Run "lockstep cdc".' }
