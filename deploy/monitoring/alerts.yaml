# Each namespace label stands for one capq. Where there is no such label, all is one.
groups:
  - name: capq-brokers
    rules:
      - alert: CapqNoLeader
        expr: max by (namespace) (capq_broker_leader) == 0 or absent(capq_broker_leader)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No broker leads, or none can be scraped. Check the brokers' logs and their election store.
      - alert: CapqNoStandby
        expr: |
          count by (namespace) (capq_broker_leader) == 1
          and on (namespace) min_over_time(capq_broker_leader[1d]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only one of the elected brokers runs.
      - alert: CapqLeaderFlapping
        expr: sum by (namespace) (resets(capq_broker_leader[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Leaders keep losing their lease. Check the election store's latency and the brokers' CPU.
      - alert: CapqBrokerBusy
        expr: rate(process_cpu_seconds_total[5m]) > 0.8 and on (job, instance) capq_broker_leader == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses most of the one core that a broker can use."
      - alert: CapqStoreFailing
        expr: capq_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store of {{ $labels.instance }} fails or has been lost. `capq status` says why.
      - alert: CapqFrontendOutOfTouch
        expr: capq_frontend_workers_in_touch < capq_frontend_workers
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} runs without its broker. Its log says why."

  - name: capq-pools
    rules:
      - alert: CapqPoolDown
        # A pool that is scaled to zero and that nobody asks for is not down, and nor is one that sleeps.
        # Batch work alone can wait, so it wakes nobody up.
        expr: |
          capq_pool_capacity == 0 and capq_pool_wanted_replicas > 0
          unless ignoring (state) capq_pool_replicas{state="up"} > 0
          unless (capq_pool_batch_waiting > 0 and capq_pool_waiting == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has requests, and no replica is up.
      - alert: CapqRequestsFailing
        # The counter leaves out the class `batch`.
        expr: |
          sum by (namespace, pool) (rate(capq_requests_total{status=~"5.."}[5m]))
          / sum by (namespace, pool) (rate(capq_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to pool {{ $labels.pool }} fail."
      - alert: CapqQueueSlow
        # The broker's histogram leaves out the class `batch`.
        expr: |
          histogram_quantile(0.9, sum by (namespace, pool, le) (rate(capq_pool_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            A tenth of the requests to pool {{ $labels.pool }} wait over 10 s.
            It needs more replicas, or more devices if its models take turns.
      - alert: CapqDiscoveryFailing
        expr: capq_pool_discovery_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Discovery fails for pool {{ $labels.pool }}. `capq status` says why.
      - alert: CapqReplicasDown
        expr: sum by (namespace, pool) (capq_pool_replicas{state=~"down|ejected"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has {{ $value }} down or ejected. `capq status` says why.
      - alert: CapqReplicaStalled
        expr: capq_replica_stalled == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has stalled or is paused, so it gets no requests. Restart it."
      - alert: CapqReplicaLagging
        # The broker clears a replica whose evidence is a minute old, so the gauge may flicker.
        expr: avg_over_time(capq_replica_lagging[5m]) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} passes its probes, but is silent or far slower than its peers."
      - alert: CapqRoleDown
        expr: |
          max by (namespace, pool, role) (
            capq_replica_info{role!=""} * on (job, instance, replica) group_left () capq_replica_up
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has no {{ $labels.role }} replica up.
      - alert: CapqLearnedCapacityFell
        expr: |
          capq_replica_capacity
            < quantile_over_time(0.5, (capq_replica_capacity and capq_replica_capacity_learned == 1)[6h:5m]) / 2
          and capq_replica_capacity_learned == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} runs under half as many requests as usual. It may lack KV memory."
      - alert: CapqStreamsCut
        expr: sum by (namespace, pool, reason) (rate(capq_streams_not_resumed_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Streams of pool {{ $labels.pool }} keep failing and are not resumed: {{ $labels.reason }}."
      - alert: CapqStreamsResuming
        expr: sum by (namespace, pool) (rate(capq_resumes_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Streams of pool {{ $labels.pool }} keep breaking. They are resumed, so clients see only pauses.
      - alert: CapqReplicaSlow
        expr: |
          capq:replica_time_to_first_token_seconds:mean5m > 1
          and capq:replica_time_to_first_token_seconds:mean5m
            > on (namespace, pool) group_left ()
              3 * quantile by (namespace, pool) (0.5, capq:replica_time_to_first_token_seconds:mean5m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} takes over three times as long as its pool's median to a first token."
      - alert: CapqCacheHitsFell
        # Engines count the prompts of batch work with the others'.
        expr: |
          sum by (namespace) (rate(capq_replica_cached_tokens_total[15m]))
            / sum by (namespace) (rate(capq_replica_prompt_tokens_total[15m]))
          < (
            sum by (namespace) (rate(capq_replica_cached_tokens_total[6h]))
              / sum by (namespace) (rate(capq_replica_prompt_tokens_total[6h])) > 0.2
          ) / 2
          unless sum by (namespace) (max_over_time(capq_pool_batch_in_flight[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The share of prompts found in a cache is under half that of the last six hours.
      - alert: CapqTenantRateLimited
        expr: sum by (namespace, tenant) (rate(capq_tenant_rate_limited_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Tenant {{ $labels.tenant }} has been over its rate for half an hour.
      - alert: CapqBudgetNearlySpent
        # It goes on once the budget is spent. A budget of 0 is there to shut its tenant out.
        expr: max by (namespace, tenant) (capq_tenant_budget_spent / (capq_tenant_budget_limit > 0)) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: Tenant {{ $labels.tenant }} has spent {{ $value | humanizePercentage }} of its budget.
      - record: capq:replica_time_to_first_token_seconds:mean5m
        expr: |
          max by (namespace, pool, replica) (capq_replica_info)
          * on (namespace, replica) group_left ()
            sum by (namespace, replica) (rate(capq_replica_time_to_first_token_seconds_sum[5m]))
          / on (namespace, replica) group_left ()
            (sum by (namespace, replica) (rate(capq_replica_time_to_first_token_seconds_count[5m])) > 0)
