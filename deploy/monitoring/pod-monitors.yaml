# For the Prometheus Operator. Apply it in capq's namespace.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: capq-broker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: capq, app.kubernetes.io/component: broker}
  podMetricsEndpoints:
    - port: admin
      interval: 10s
      authorization:
        credentials: {name: capq-tokens, key: read-token}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: capq-frontend
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: capq, app.kubernetes.io/component: frontend}
  podMetricsEndpoints:
    - port: http
      interval: 10s
