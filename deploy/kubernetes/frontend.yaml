apiVersion: apps/v1
kind: Deployment
metadata:
  name: capq-frontend
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: frontend}
  template:
    metadata:
      labels: {app.kubernetes.io/component: frontend}
    spec:
      automountServiceAccountToken: false
      # Longer than drain_delay and drain_timeout together. A pod ends as soon as its last stream does.
      terminationGracePeriodSeconds: 630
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
            matchLabels: {app.kubernetes.io/component: frontend}
          matchLabelKeys: [pod-template-hash]
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: frontend}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: frontend
          image: capq
          args:
            - frontend
            - --broker=capq-broker:7771
            - --host=0.0.0.0
            - --run-dir=/tmp/capq
            # It serves on until every node has dropped it from the Service, so it needs no preStop hook.
            - --set=frontend.drain_delay=10s
            - --set=frontend.drain_timeout=10m
          env:
            - name: CAPQ_TOKEN
              valueFrom:
                secretKeyRef: {name: capq-tokens, key: token}
            # Empty, and so without effect, where Kubernetes does not copy the node's zone to its pods.
            - name: CAPQ_ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
          ports:
            - {name: http, containerPort: 7770}
          # Once it is ready, neither the broker's loss nor the replicas' fails a probe.
          startupProbe:
            httpGet: {path: /-/live, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /-/healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /-/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # Memory covers frontend.limits.waiting_bodies_size.
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: capq
spec:
  selector: {app.kubernetes.io/component: frontend}
  ports:
    - {name: http, port: 7770, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: capq-frontend
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: frontend}
