{{- $frontend := list . "frontend" }}
{{- $own := .Values.frontend }}
{{- $scheme := dig "frontend" "tls" "cert" "" .Values.config | empty | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "capq.metadata" (append $frontend "-frontend") | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $own.replicaCount) }}
  replicas: {{ $own.replicaCount }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "capq.selector" $frontend | nindent 6 }}
  template:
    metadata:
      {{- include "capq.podMetadata" $frontend | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      # A pod ends as soon as its last stream does.
      terminationGracePeriodSeconds: {{ add $own.drainDelaySeconds $own.drainTimeoutSeconds 20 }}
      {{- include "capq.podSpec" $frontend | nindent 6 }}
      containers:
        - {{ include "capq.container" $frontend | indent 10 | trim }}
          args:
            - frontend
            - --config=/etc/capq/frontend.yaml
            - --run-dir=/tmp/capq
          env:
            - name: CAPQ_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "capq.tokens" . | quote }}, key: token}
            # Empty, and so without effect, before Kubernetes 1.35, which copies the node's zone to its pods.
            - name: CAPQ_ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            {{- include "capq.more" $own.env | nindent 12 }}
          {{- with $own.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 7770}
          # Once it is ready, neither the broker's loss nor the replicas' fails a probe.
          startupProbe:
            httpGet: {path: /-/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /-/ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /-/live, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: config, mountPath: /etc/capq, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- include "capq.more" $own.volumeMounts | nindent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ include "capq.fullname" . }}-frontend}
        # It holds the usage that no broker has stored yet.
        - name: tmp
          emptyDir: {}
        {{- include "capq.more" $own.volumes | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "capq.metadata" (append $frontend "") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "capq.selector" $frontend | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
