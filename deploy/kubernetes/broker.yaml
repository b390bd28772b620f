apiVersion: apps/v1
kind: Deployment
metadata:
  name: capq-broker
spec:
  replicas: 2
  # Longer than an election and its recovery window, so that a rollout never ends two leaders in a row.
  minReadySeconds: 15
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: broker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: broker}
    spec:
      serviceAccountName: capq-broker
      # A Service named capq would otherwise set CAPQ_PORT and the like, which are capq's own variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: broker}
          matchLabelKeys: [pod-template-hash]
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: broker}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: broker
          image: capq
          args:
            - broker
            - --config=/etc/capq/broker.yaml
            - --elect=kubernetes://$(NAMESPACE)/capq
            # Used only without --elect, which keeps run-time changes in the Secret capq-changes.
            - --run-dir=/tmp/capq
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: CAPQ_TOKEN
              valueFrom:
                secretKeyRef: {name: capq-tokens, key: token}
            - name: CAPQ_BROKER__READ_TOKEN
              valueFrom:
                secretKeyRef: {name: capq-tokens, key: read-token}
          # For each ${NAME} in the configuration: tenants' and replicas' keys.
          envFrom:
            - secretRef: {name: capq-keys, optional: true}
          ports:
            - {name: grpc, containerPort: 7771}
            - {name: admin, containerPort: 7772}
          # A standby passes these too, or no rollout could finish.
          startupProbe:
            grpc: {port: 7771}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 7771}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 7771}
            timeoutSeconds: 5
          # No limit on CPU: a throttled broker delays every request. Memory covers broker.index_memory.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/capq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: capq-broker}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
---
# Its name resolves to every broker, and frontends find the leader among them.
apiVersion: v1
kind: Service
metadata:
  name: capq-broker
spec:
  clusterIP: None
  # A broker may be elected before its first probe.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: broker}
  ports:
    - {name: grpc, port: 7771, targetPort: grpc}
    - {name: admin, port: 7772, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: capq-broker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: broker}
