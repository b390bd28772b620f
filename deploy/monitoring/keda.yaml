# Scales the Deployment `vllm` to what the pool `chat` wants. docs/monitoring.md explains the metric.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 1
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A queue grows for as long as a model loads, and asks for far more replicas than will be needed after.
        scaleUp:
          policies:
            - {type: Percent, value: 100, periodSeconds: 180}
        # A replica takes its cache with it.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus
      # The metric over the threshold is the number of pods.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # It looks back over an election. Add namespace="..." if this Prometheus scrapes more than one capq.
        query: max(max_over_time(capq_pool_wanted_replicas{pool="chat"}[1m]))
        threshold: "1"
        # Without a leader there is no value. That must keep the replicas, and not count as zero.
        ignoreNullValues: "false"
