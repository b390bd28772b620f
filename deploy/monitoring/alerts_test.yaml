# promtool test rules alerts_test.yaml
# Each test names all the alerts that fire, so it also shows which stay quiet.
rule_files: [alerts.yaml]
tests:
  - name: brokers
    interval: 1m
    input_series:
      - {series: 'capq_broker_leader{namespace="well", instance="a"}', values: 1x30}
      - {series: 'capq_broker_leader{namespace="well", instance="b"}', values: 0x30}
      - {series: 'capq_broker_leader{namespace="never-elected", instance="c"}', values: 1x30}
      - {series: 'capq_broker_leader{namespace="leaderless", instance="d"}', values: 0x30}
      - {series: 'capq_broker_leader{namespace="leaderless", instance="e"}', values: 0x30}
      - {series: 'capq_broker_leader{namespace="alone", instance="f"}', values: 1x30}
      - {series: 'capq_broker_leader{namespace="alone", instance="g"}', values: 0x5 stale}
      - {series: 'capq_broker_leader{namespace="flapping", instance="h"}', values: 1x25 0 1 0 1 1}
      - {series: 'capq_broker_leader{namespace="flapping", instance="i"}', values: 0x25 1 0 1 0 0}
      - {series: 'process_cpu_seconds_total{namespace="never-elected", instance="c"}', values: 0+55x30}
      - {series: 'process_cpu_seconds_total{namespace="well", instance="a"}', values: 0+30x30}
      - {series: 'process_cpu_seconds_total{instance="not-capq"}', values: 0+60x30}
    promql_expr_test:
      - expr: &firing count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="CapqNoLeader", namespace="leaderless"}', value: 1}
          - {labels: '{alertname="CapqNoStandby", namespace="alone"}', value: 1}
          - {labels: '{alertname="CapqLeaderFlapping", namespace="flapping"}', value: 1}
          - {labels: '{alertname="CapqBrokerBusy", namespace="never-elected", instance="c"}', value: 1}

  - name: the only broker is gone
    interval: 1m
    input_series:
      - {series: capq_broker_leader, values: 1x2 stale}
      - {series: 'capq_frontend_workers{instance="a"}', values: 2x5}
      - {series: 'capq_frontend_workers_in_touch{instance="a"}', values: 2x2 0x2}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="CapqNoLeader"}', value: 1}
          - {labels: '{alertname="CapqFrontendOutOfTouch", instance="a"}', value: 1}

  - name: pools
    interval: 1m
    input_series:
      - {series: capq_broker_leader, values: 1x20}
      - {series: 'capq_pool_capacity{pool="bad"}', values: 0x20}
      - {series: 'capq_pool_wanted_replicas{pool="bad"}', values: 1x20}
      - {series: 'capq_pool_capacity{pool="asleep"}', values: 0x20}
      - {series: 'capq_pool_wanted_replicas{pool="asleep"}', values: 0x20}
      - {series: 'capq_pool_capacity{pool="batch"}', values: 0x20}
      - {series: 'capq_pool_wanted_replicas{pool="batch"}', values: 1x20}
      - {series: 'capq_pool_waiting{pool="batch"}', values: 0x20}
      - {series: 'capq_pool_batch_waiting{pool="batch"}', values: 9x20}
      - {series: 'capq_pool_waiting{pool="bad"}', values: 1x20}
      - {series: 'capq_pool_batch_waiting{pool="bad"}', values: 9x20}
      - {series: 'capq_pool_capacity{pool="waking"}', values: 0x20}
      - {series: 'capq_pool_wanted_replicas{pool="waking"}', values: 1x20}
      - {series: 'capq_pool_replicas{pool="waking", state="up"}', values: 1x20}
      - {series: 'capq_pool_replicas{pool="bad", state="up"}', values: 0x20}
      - {series: 'capq_pool_discovery_failing{pool="bad"}', values: 1x20}
      - {series: 'capq_pool_discovery_failing{pool="well"}', values: 0x18 1 1}
      - {series: 'capq_pool_replicas{pool="bad", state="ejected"}', values: 2x20}
      - {series: 'capq_pool_replicas{pool="well", state="drained"}', values: 2x20}
      - {series: 'capq_requests_total{pool="bad", status="200"}', values: 0+90x20}
      - {series: 'capq_requests_total{pool="bad", status="503"}', values: 0+10x20}
      - {series: 'capq_requests_total{pool="well", status="429"}', values: 0+99x20}
      - {series: 'capq_requests_total{pool="well", status="502"}', values: 0+1x20}
      - {series: 'capq_pool_queue_wait_seconds_bucket{pool="bad", le="10.0"}', values: 0+80x20}
      - {series: 'capq_pool_queue_wait_seconds_bucket{pool="bad", le="30.0"}', values: 0+100x20}
      - {series: 'capq_pool_queue_wait_seconds_bucket{pool="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'capq_pool_queue_wait_seconds_bucket{pool="well", le="10.0"}', values: 0+95x20}
      - {series: 'capq_pool_queue_wait_seconds_bucket{pool="well", le="30.0"}', values: 0+100x20}
      - {series: 'capq_pool_queue_wait_seconds_bucket{pool="well", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="CapqPoolDown", pool="bad"}', value: 1}
          - {labels: '{alertname="CapqDiscoveryFailing", pool="bad"}', value: 1}
          - {labels: '{alertname="CapqReplicasDown", pool="bad"}', value: 1}
          - {labels: '{alertname="CapqRequestsFailing", pool="bad"}', value: 1}
          - {labels: '{alertname="CapqQueueSlow", pool="bad"}', value: 1}
    alert_rule_test:
      - alertname: CapqRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {pool: bad, severity: critical}
            exp_annotations: {summary: 10% of the requests to pool bad fail.}

  - name: a slow replica beside two fast ones and an idle one
    interval: 1m
    input_series:
      - {series: capq_broker_leader, values: 1x20}
      - {series: 'capq_replica_info{pool="chat", replica="a"}', values: 1x20}
      - {series: 'capq_replica_info{pool="chat", replica="b"}', values: 1x20}
      - {series: 'capq_replica_info{pool="chat", replica="slow"}', values: 1x20}
      - {series: 'capq_replica_info{pool="chat", replica="idle"}', values: 1x20}
      - {series: 'capq_replica_info{pool="own", replica="slow"}', values: 1x20}
      - {series: 'capq_replica_time_to_first_token_seconds_count{replica="a"}', values: 0+10x20}
      - {series: 'capq_replica_time_to_first_token_seconds_count{replica="b"}', values: 0+10x20}
      - {series: 'capq_replica_time_to_first_token_seconds_count{replica="slow"}', values: 0+10x20}
      - {series: 'capq_replica_time_to_first_token_seconds_count{replica="idle"}', values: 0x20}
      - {series: 'capq_replica_time_to_first_token_seconds_sum{replica="a"}', values: 0+10x20}
      - {series: 'capq_replica_time_to_first_token_seconds_sum{replica="b"}', values: 0+15x20}
      - {series: 'capq_replica_time_to_first_token_seconds_sum{replica="slow"}', values: 0+50x20}
      - {series: 'capq_replica_time_to_first_token_seconds_sum{replica="idle"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="CapqReplicaSlow", pool="chat", replica="slow"}', value: 1}

  - name: engines, roles and streams
    interval: 1m
    input_series:
      - {series: capq_broker_leader, values: 1x120}
      - {series: 'capq_replica_stalled{replica="stalled"}', values: 0x110 1x9}
      - {series: 'capq_replica_stalled{replica="recovered"}', values: 1x110 0x9}
      - {series: 'capq_replica_lagging{replica="hung"}', values: 0x110 1 1 1 1 0 1 1 1 1 1}
      - {series: 'capq_replica_lagging{replica="hiccup"}', values: 0x117 1 0 0}
      - {series: 'capq_replica_info{pool="split", replica="p", role="prefill"}', values: 1x120}
      - {series: 'capq_replica_info{pool="split", replica="d1", role="decode"}', values: 1x120}
      - {series: 'capq_replica_info{pool="split", replica="d2", role="decode"}', values: 1x120}
      - {series: 'capq_replica_up{replica="p"}', values: 0x120}
      - {series: 'capq_replica_up{replica="d1"}', values: 0x120}
      - {series: 'capq_replica_up{replica="d2"}', values: 1x120}
      - {series: 'capq_replica_capacity{replica="shrunk"}', values: 64x99 16x20}
      - {series: 'capq_replica_capacity_learned{replica="shrunk"}', values: 1x120}
      - {series: 'capq_replica_capacity{replica="just-learned"}', values: 256x99 16x20}
      - {series: 'capq_replica_capacity_learned{replica="just-learned"}', values: 0x99 1x20}
      - {series: 'capq_replica_capacity{replica="resized"}', values: 64x99 16x20}
      - {series: 'capq_replica_capacity_learned{replica="resized"}', values: 0x120}
      - {series: 'capq_streams_not_resumed_total{pool="bad", reason="tools"}', values: 0+1x120}
      - {series: 'capq_streams_not_resumed_total{pool="once", reason="tools"}', values: 0x115 9x4}
      - {series: 'capq_resumes_total{pool="bad"}', values: 0+1x120}
      - {series: 'capq_resumes_total{pool="once"}', values: 0x115 9x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 120m
        exp_samples:
          - {labels: '{alertname="CapqReplicaStalled", replica="stalled"}', value: 1}
          - {labels: '{alertname="CapqReplicaLagging", replica="hung"}', value: 1}
          - {labels: '{alertname="CapqRoleDown", pool="split", role="prefill"}', value: 1}
          - {labels: '{alertname="CapqLearnedCapacityFell", replica="shrunk"}', value: 1}
          - {labels: '{alertname="CapqStreamsCut", pool="bad", reason="tools"}', value: 1}
          - {labels: '{alertname="CapqStreamsResuming", pool="bad"}', value: 1}

  - name: caches go cold, and a tenant stays over its rate
    interval: 1m
    input_series:
      - {series: capq_broker_leader, values: 1x160}
      - {series: 'capq_replica_prompt_tokens_total{namespace="cold"}', values: 0+100x160}
      - {series: 'capq_replica_cached_tokens_total{namespace="cold"}', values: 0+80x120 9610+10x39}
      - {series: 'capq_replica_prompt_tokens_total{namespace="never-warm"}', values: 0+100x160}
      - {series: 'capq_replica_cached_tokens_total{namespace="never-warm"}', values: 0+5x120 600x39}
      - {series: 'capq_replica_prompt_tokens_total{namespace="batch"}', values: 0+100x160}
      - {series: 'capq_replica_cached_tokens_total{namespace="batch"}', values: 0+80x120 9610+10x39}
      - {series: 'capq_pool_batch_in_flight{namespace="batch"}', values: 0x120 8x39}
      - {series: 'capq_tenant_rate_limited_total{tenant="greedy"}', values: 0+1x160}
      - {series: 'capq_tenant_rate_limited_total{tenant="burst"}', values: 0x150 1+1x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 160m
        exp_samples:
          - {labels: '{alertname="CapqCacheHitsFell", namespace="cold"}', value: 1}
          - {labels: '{alertname="CapqTenantRateLimited", tenant="greedy"}', value: 1}

  - name: a store fails, and budgets run out
    interval: 1m
    input_series:
      - {series: capq_broker_leader, values: 1x10}
      - {series: 'capq_store_up{instance="full"}', values: 1x5 0x4}
      - {series: 'capq_store_up{instance="briefly-locked"}', values: 1x9 0}
      - {series: 'capq_tenant_budget_limit{tenant="nearly"}', values: 500x10}
      - {series: 'capq_tenant_budget_spent{tenant="nearly"}', values: 0+40x10}
      - {series: 'capq_tenant_budget_limit{tenant="spent"}', values: 500x10}
      - {series: 'capq_tenant_budget_spent{tenant="spent"}', values: 501x10}
      - {series: 'capq_tenant_budget_limit{tenant="thrifty"}', values: 500x10}
      - {series: 'capq_tenant_budget_spent{tenant="thrifty"}', values: 399x10}
      - {series: 'capq_tenant_budget_limit{tenant="renewed"}', values: 500x10}
      - {series: 'capq_tenant_budget_spent{tenant="renewed"}', values: 500x9 0}
      - {series: 'capq_tenant_budget_limit{tenant="shut-out"}', values: 0x10}
      - {series: 'capq_tenant_budget_spent{tenant="shut-out"}', values: 7x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="CapqStoreFailing", instance="full"}', value: 1}
          - {labels: '{alertname="CapqBudgetNearlySpent", tenant="nearly"}', value: 1}
          - {labels: '{alertname="CapqBudgetNearlySpent", tenant="spent"}', value: 1}
