# Every endpoint reports the whole fleet, so each expression takes their `max` before it adds anything up.
groups:
  - name: toolq
    rules:
      - alert: ToolqUnreachable
        expr: max by (fleet) (up{job="toolq"}) == 0 or absent(up{job="toolq"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No endpoint gives metrics. Redis or the gateways are down, or the token is wrong. Run `toolq doctor`.

      - alert: ToolqRegistryDown
        expr: max by (fleet) (toolq_registry_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: No registry leads, so no tools, skills or policy are published.

      - alert: ToolqConfigRefused
        expr: max by (fleet, service) (toolq_refused_configs) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.service }} has refused a change to its config, and runs on the earlier one. See `toolq status`.

      - alert: ToolqRedisLacksReplicas
        expr: max by (fleet, node) (toolq_redis_replicas) < max by (fleet, node) (toolq_redis_replicas_wanted)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis at {{ $labels.node }} lacks healthy replicas, so calls are at risk or refused. See `toolq status`.

      - alert: ToolqServerDown
        expr: max by (fleet, server) (toolq_server_up) == 0 unless max by (fleet, server) (toolq_server_paused) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker can run the calls of {{ $labels.server }}. See `toolq status`.

      - alert: ToolqCallsWaiting
        expr: |
          max by (fleet, server) (toolq_oldest_wait_seconds) > 60
          unless max by (fleet, server) (toolq_server_paused) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.server }} wait for over a minute. Add workers, or raise its `rate`.

      - alert: ToolqCallsFailing
        expr: |
          max by (fleet, server) (rate(toolq_faults_total[5m]))
          / sum by (fleet, server) (max by (fleet, server, state) (rate(toolq_server_calls_total[5m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.server }} fail. See `toolq audit --state failed`."

      - alert: ToolqCallsInterrupted
        expr: max by (fleet, server) (increase(toolq_server_calls_total{state="interrupted"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.server }} may or may not have run. See `toolq calls --state interrupted`.

      - alert: ToolqServerFlapping
        expr: max by (fleet, server) (increase(toolq_reconnects_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} keeps losing its connection. See `toolq logs {{ $labels.server }}`."

      - alert: ToolqKeysFillingUp
        expr: max by (fleet) (toolq_stored_bytes{kind="keys"}) / max by (fleet) (toolq_share_bytes{kind="keys"}) > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Idempotency keys near their share, past which keyed calls are refused. Raise `retention.maxBytes`.

      - alert: ToolqStorageFillingUp
        expr: max by (fleet, kind) (toolq_stored_bytes{kind!="keys"}) / max by (fleet, kind) (toolq_share_bytes) > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.kind }} calls near their share of `retention.maxBytes`. Run `toolq doctor`.

      - alert: ToolqDamageFound
        expr: max by (fleet) (toolq_damage_timestamp_seconds) > time() - 3600
        labels: {severity: warning}
        annotations:
          summary: A damaged record or key was found in Redis within the last hour. Run `toolq doctor`.

      - alert: ToolqHistoryBehind
        expr: max by (fleet) (toolq_history_lag_seconds) > 60 or max by (fleet) (toolq_history_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The history is down or behind, and will miss what Redis trims meanwhile. Run `toolq doctor`.

      - alert: ToolqHistoryGap
        expr: max by (fleet) (toolq_history_gap_timestamp_seconds) > time() - 3600
        labels: {severity: warning}
        annotations:
          summary: The history has missed entries of the audit trail. See `toolq audit --type gap`.

      - alert: ToolqServerPaused
        expr: max by (fleet, server) (toolq_server_paused) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.server }} is still paused. Run `toolq resume {{ $labels.server }}`."

      - alert: ToolqToolsWithheld
        expr: max by (fleet, server) (toolq_withheld_tools) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: Tools of {{ $labels.server }} differ from its pin. Review them with `toolq accept {{ $labels.server }}`.

      - alert: ToolqApprovalsWaiting
        expr: max by (fleet) (toolq_held_calls) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Calls wait for approval. See `toolq calls --state held`.
