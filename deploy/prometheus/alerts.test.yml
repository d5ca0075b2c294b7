# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one endpoint of two may be down
    interval: 1m
    input_series:
      - {series: 'up{job="toolq",fleet="main",instance="a"}', values: 0x10}
      - {series: 'up{job="toolq",fleet="main",instance="b"}', values: 1x4 0x5}
    alert_rule_test:
      - {alertname: ToolqUnreachable, eval_time: 6m}
      - alertname: ToolqUnreachable
        eval_time: 7m
        exp_alerts:
          - exp_labels: {fleet: main, severity: critical}
            exp_annotations: &unreachable
              summary: No endpoint gives metrics. Redis or the gateways are down, or the token is wrong. Run `toolq doctor`.

  - name: nothing is scraped
    interval: 1m
    alert_rule_test:
      - alertname: ToolqUnreachable
        eval_time: 2m
        exp_alerts: [{exp_labels: {job: toolq, severity: critical}, exp_annotations: *unreachable}]

  - name: a registry may restart, and one fleet's doesn't stand in for another's
    interval: 1m
    input_series:
      - {series: 'toolq_registry_up{fleet="main"}', values: 1 0 1 0 0 0}
      - {series: 'toolq_registry_up{fleet="other"}', values: 1x5}
    alert_rule_test:
      - {alertname: ToolqRegistryDown, eval_time: 4m}
      - alertname: ToolqRegistryDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {fleet: main, severity: warning}
            exp_annotations: {summary: "No registry leads, so no tools, skills or policy are published."}

  - name: a typo in the config that is mended at once raises nothing
    interval: 1m
    input_series:
      - {series: 'toolq_refused_configs{service="registry"}', values: 0 1 0 1 1 1}
    alert_rule_test:
      - {alertname: ToolqConfigRefused, eval_time: 4m}
      - alertname: ToolqConfigRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {service: registry, severity: warning}
            exp_annotations:
              summary: A registry has refused a change to its config, and runs on the earlier one. See `toolq status`.

  - name: a paused server raises only a reminder
    interval: 1m
    input_series:
      - {series: 'toolq_server_up{server="git",instance="a"}', values: 0x60}
      - {series: 'toolq_server_up{server="git",instance="b"}', values: 0x60}
      - {series: 'toolq_server_up{server="time"}', values: 0x60}
      - {series: 'toolq_server_up{server="search"}', values: 1x60}
      - {series: 'toolq_oldest_wait_seconds{server="git"}', values: 0+60x60}
      - {series: 'toolq_oldest_wait_seconds{server="time"}', values: 0+60x60}
      - {series: 'toolq_oldest_wait_seconds{server="search"}', values: 59x60}
      - {series: 'toolq_server_paused{server="git"}', values: 0x60}
      - {series: 'toolq_server_paused{server="time"}', values: 1x60}
    alert_rule_test:
      - alertname: ToolqServerDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {server: git, severity: critical}
            exp_annotations: {summary: No worker can run the calls of git. See `toolq status`.}
      - alertname: ToolqCallsWaiting
        eval_time: 4m
        exp_alerts:
          - exp_labels: {server: git, severity: warning}
            exp_annotations: {summary: "Calls to git wait for over a minute. Add workers, or raise its `rate`."}
      - {alertname: ToolqServerPaused, eval_time: 59m}
      - alertname: ToolqServerPaused
        eval_time: 60m
        exp_alerts:
          - exp_labels: {server: time, severity: info}
            exp_annotations: {summary: time is still paused. Run `toolq resume time`.}

  - name: the share of failures is the same from two endpoints, and refusals aren't a server's failures
    interval: 1m
    input_series:
      - {series: 'toolq_server_calls_total{server="git",state="completed",instance="a"}', values: 0+90x20}
      - {series: 'toolq_server_calls_total{server="git",state="completed",instance="b"}', values: 0+90x20}
      - {series: 'toolq_server_calls_total{server="git",state="failed",instance="a"}', values: 0+10x20}
      - {series: 'toolq_server_calls_total{server="git",state="failed",instance="b"}', values: 0+10x20}
      - {series: 'toolq_faults_total{server="git",instance="a"}', values: 0+10x20}
      - {series: 'toolq_faults_total{server="git",instance="b"}', values: 0+10x20}
      - {series: 'toolq_server_calls_total{server="time",state="completed"}', values: 0+50x20}
      - {series: 'toolq_server_calls_total{server="time",state="failed"}', values: 0+50x20}
      - {series: 'toolq_faults_total{server="time"}', values: 0+4x20}
      - {series: 'toolq_server_calls_total{server="search",state="failed"}', values: 7x20}
      - {series: 'toolq_faults_total{server="search"}', values: 7x20}
    alert_rule_test:
      - alertname: ToolqCallsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {server: git, severity: warning}
            exp_annotations: {summary: 10% of the calls to git fail. See `toolq audit --state failed`.}

  - name: a single interrupted call is told
    interval: 1m
    input_series:
      - {series: 'toolq_server_calls_total{server="git",state="interrupted"}', values: 0x4 1x20}
    alert_rule_test:
      - {alertname: ToolqCallsInterrupted, eval_time: 4m}
      - alertname: ToolqCallsInterrupted
        eval_time: 5m
        exp_alerts:
          - exp_labels: {server: git, severity: warning}
            exp_annotations: {summary: Calls to git may or may not have run. See `toolq calls --state interrupted`.}
      - {alertname: ToolqCallsInterrupted, eval_time: 21m}

  - name: reconnects aren't added up across endpoints
    interval: 1m
    input_series:
      - {series: 'toolq_reconnects_total{server="git"}', values: 0+1x15}
      - {series: 'toolq_reconnects_total{server="time",instance="a"}', values: 0x7 4x7}
      - {series: 'toolq_reconnects_total{server="time",instance="b"}', values: 0x7 4x7}
    alert_rule_test:
      - alertname: ToolqServerFlapping
        eval_time: 15m
        exp_alerts:
          - exp_labels: {server: git, severity: warning}
            exp_annotations: {summary: git keeps losing its connection. See `toolq logs git`.}

  - name: what waits for a person
    interval: 1m
    input_series:
      - {series: 'toolq_withheld_tools{server="git"}', values: 2x15}
      - {series: 'toolq_withheld_tools{server="time"}', values: 0x15}
      - {series: toolq_held_calls, values: 1x15}
    alert_rule_test:
      - alertname: ToolqToolsWithheld
        eval_time: 5m
        exp_alerts:
          - exp_labels: {server: git, severity: info}
            exp_annotations: {summary: Tools of git differ from its pin. Review them with `toolq accept git`.}
      - {alertname: ToolqApprovalsWaiting, eval_time: 14m}
      - alertname: ToolqApprovalsWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: Calls wait for approval. See `toolq calls --state held`.}

  - name: a share is nearly full
    interval: 1m
    input_series:
      - {series: 'toolq_stored_bytes{kind="keys"}', values: 60x4 71x10}
      - {series: 'toolq_stored_bytes{kind="open"}', values: 90x15}
      - {series: 'toolq_stored_bytes{kind="results"}', values: 900x15}
      - {series: 'toolq_share_bytes{kind="keys"}', values: 100x15}
      - {series: 'toolq_share_bytes{kind="open"}', values: 100x15}
    alert_rule_test:
      - {alertname: ToolqKeysFillingUp, eval_time: 9m}
      - alertname: ToolqKeysFillingUp
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Idempotency keys near their share, past which keyed calls are refused. Raise `retention.maxBytes`.
      - alertname: ToolqStorageFillingUp
        eval_time: 10m
        exp_alerts:
          - exp_labels: {kind: open, severity: warning}
            exp_annotations: {summary: The open calls near their share of `retention.maxBytes`. Run `toolq doctor`.}

  - name: damage is reported for an hour
    interval: 1m
    input_series:
      - {series: toolq_damage_timestamp_seconds, values: 0x119 7200x120}
    alert_rule_test:
      - {alertname: ToolqDamageFound, eval_time: 119m}
      - alertname: ToolqDamageFound
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A damaged record or key was found in Redis within the last hour. Run `toolq doctor`.}
      - {alertname: ToolqDamageFound, eval_time: 181m}

  - name: a master lacks replicas for longer than a failover takes, and one that never had any is left alone
    interval: 30s
    input_series:
      - {series: 'toolq_redis_replicas{node="a:6379"}', values: 1 0 1 1 0x4}
      - {series: 'toolq_redis_replicas_wanted{node="a:6379"}', values: 1x8}
      - {series: 'toolq_redis_replicas{node="b:6379"}', values: 0x8}
      - {series: 'toolq_redis_replicas_wanted{node="b:6379"}', values: 0x8}
    alert_rule_test:
      - {alertname: ToolqRedisLacksReplicas, eval_time: 1m}
      - {alertname: ToolqRedisLacksReplicas, eval_time: 2m}
      - alertname: ToolqRedisLacksReplicas
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: "a:6379", severity: critical}
            exp_annotations:
              summary: Redis at a:6379 lacks healthy replicas, so calls are at risk or refused. See `toolq status`.

  - name: the history lags, recovers, and then goes down and misses entries
    interval: 1m
    input_series:
      - {series: toolq_history_lag_seconds, values: 0x99 70x4 0x20}
      - {series: toolq_history_up, values: 1x109 0x15}
      - {series: toolq_history_gap_timestamp_seconds, values: 0x119 7200x5}
    alert_rule_test:
      - {alertname: ToolqHistoryBehind, eval_time: 101m}
      - alertname: ToolqHistoryBehind
        eval_time: 103m
        exp_alerts: &behind
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The history is down or behind, and will miss what Redis trims meanwhile. Run `toolq doctor`.
      - {alertname: ToolqHistoryBehind, eval_time: 108m}
      - {alertname: ToolqHistoryBehind, eval_time: 113m, exp_alerts: *behind}
      - {alertname: ToolqHistoryGap, eval_time: 119m}
      - alertname: ToolqHistoryGap
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The history has missed entries of the audit trail. See `toolq audit --type gap`.}
