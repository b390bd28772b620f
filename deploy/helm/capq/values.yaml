# docs/deployment.md has the steps.

# Your model servers. Name their Service, or give their pods' labels. Neither is needed if `config` has pools.
engines:
  service: ""
  selector: {}
  # The name of a port of the Service, or its number on the pods. Default: the only one; with `selector`, 8000.
  port: null
  # The pool that they make. Its other settings go under `config.pools`.
  pool: default

# capq.yaml, as docs/configuration.md describes it. Frontends get only its `frontend` part.
config: {}

image:
  repository: capq
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""

# A Secret with `token` and `read-token`. The chart makes none, since it would change at each render.
# Default: FULLNAME-tokens.
existingSecret: ""
# An optional Secret whose entry NAME the brokers' `config` can use as ${NAME}. Default: FULLNAME-keys.
keysSecret: ""

# Where usage, budgets and run-time keys are kept. They and run-time changes do not move if you change `kind`.
store:
  # sqlite: one broker, with a volume. postgres: elected brokers. none: elected brokers that keep no usage.
  kind: sqlite
  sqlite:
    size: 5Gi
    # It must be block storage: SQLite is not safe on NFS. Default: the cluster's.
    storageClassName: ""
    existingClaim: ""
  postgres:
    # A Secret that holds postgresql://USER:PASSWORD@HOST/DATABASE.
    existingSecret: ""
    key: uri

# In an IPv6 cluster, "::".
listenOn: 0.0.0.0

# The brokers' account. Frontends get no credential for the API server.
serviceAccount:
  create: true
  name: ""
  annotations: {}
rbac:
  create: true

broker:
  # Default: 1 with SQLite, else 2.
  replicaCount: null
  # No limit on CPU: a throttled broker delays every request. Memory covers broker.index_memory.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 1Gi}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

frontend:
  # With null, the count is left to your own autoscaler.
  replicaCount: 3
  # A pod that is told to end serves on for this long, until every node has dropped it from the Service.
  drainDelaySeconds: 10
  # Then its open streams have this long. The pod's grace period is longer than both together.
  drainTimeoutSeconds: 600
  # Memory covers frontend.limits.waiting_bodies_size.
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

podSecurityContext:
  runAsNonRoot: true
  fsGroup: 65532
  # Otherwise each mount lets the group write to the broker's folder, which capq refuses.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# The frontends' Service.
service:
  type: ClusterIP
  port: 7770
  annotations: {}

# Without tenants or issuers in `config`, capq asks for no key. The chart then refuses to open it beyond the
# cluster, unless this is true.
allowAnonymous: false

ingress:
  enabled: false
  className: ""
  annotations: {}
  hosts: []
  # Prefixes. With `/`, anyone can also read /metrics and /health, which name your replicas.
  paths: [/v1]
  tls: []

# Needs the Gateway API.
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  paths: [/v1]
  annotations: {}

# Needs the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 10s
  labels: {}

keda:
  # Needs KEDA. By the name of the Deployment to scale, for example `vllm: {maxReplicaCount: 8}`. Each may also
  # have `kind`, `namespace`, `pool` (engines.pool), `role`, `minReplicaCount` (0), `cooldownPeriod` (600)
  # and `behavior`.
  scaledObjects: {}
  # The autoscaler's behavior, for each that has none of its own.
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

extraObjects: []
