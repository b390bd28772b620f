{{- $name := include "capq.fullname" . }}
{{- $broker := list . "broker" }}
{{- $isAlone := eq .Values.store.kind "sqlite" }}
{{- $probe := "grpc: {port: 7771}" }}
{{- if dig "broker" "tls" "cert" "" .Values.config }}
  {{- /* The kubelet's gRPC probe has no TLS. */}}
  {{- $probe = "tcpSocket: {port: 7771}" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "capq.metadata" (append $broker "-broker") | nindent 2 }}
spec:
  replicas: {{ .Values.broker.replicaCount | default (ternary 1 2 $isAlone) }}
  {{- if $isAlone }}
  # Without an election, two brokers would each grant every slot. Frontends serve on meanwhile.
  strategy: {type: Recreate}
  {{- else }}
  # Longer than an election and its recovery window, so that a rollout never ends two leaders in a row.
  minReadySeconds: 15
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "capq.selector" $broker | nindent 6 }}
  template:
    metadata:
      {{- include "capq.podMetadata" $broker | nindent 6 }}
    spec:
      serviceAccountName: {{ include "capq.account" . | quote }}
      {{- include "capq.podSpec" $broker | nindent 6 }}
      containers:
        - {{ include "capq.container" $broker | indent 10 | trim }}
          args:
            - broker
            - --config=/etc/capq/broker.yaml
            - --run-dir=/var/lib/capq/broker
            {{- if not $isAlone }}
            - --elect=kubernetes://{{ .Release.Namespace }}/{{ $name }}
            {{- end }}
          env:
            - name: CAPQ_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "capq.tokens" . | quote }}, key: token}
            - name: CAPQ_BROKER__READ_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "capq.tokens" . | quote }}, key: read-token}
            {{- with .Values.store.postgres }}
            {{- if .existingSecret }}
            - name: CAPQ_BROKER__STORE
              valueFrom:
                secretKeyRef: {name: {{ quote .existingSecret }}, key: {{ quote .key }}}
            {{- end }}
            {{- end }}
            {{- include "capq.more" .Values.broker.env | nindent 12 }}
          envFrom:
            - secretRef:
                name: {{ .Values.keysSecret | default (printf "%s-keys" $name) | quote }}
                optional: {{ empty .Values.keysSecret }}
            {{- include "capq.more" .Values.broker.envFrom | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7771}
            - {name: admin, containerPort: 7772}
            {{- if .Values.keda.scaledObjects }}
            - {name: scaler, containerPort: 7773}
            {{- end }}
          # A standby passes these too, or no rollout could finish.
          startupProbe:
            {{ $probe }}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            {{ $probe }}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            {{ $probe }}
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/capq, readOnly: true}
            - {name: state, mountPath: /var/lib/capq}
            - {name: tmp, mountPath: /tmp}
            {{- include "capq.more" .Values.broker.volumeMounts | nindent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}-broker}
        - name: state
          {{- if $isAlone }}
          persistentVolumeClaim:
            claimName: {{ .Values.store.sqlite.existingClaim | default (printf "%s-store" $name) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- include "capq.more" .Values.broker.volumes | nindent 8 }}
---
# Its name resolves to every broker, and frontends find the leader among them.
apiVersion: v1
kind: Service
metadata:
  {{- include "capq.metadata" (append $broker "-broker") | nindent 2 }}
spec:
  clusterIP: None
  # A broker may be elected before its first probe.
  publishNotReadyAddresses: true
  selector:
    {{- include "capq.selector" $broker | nindent 4 }}
  ports:
    - {name: grpc, port: 7771, targetPort: grpc}
    - {name: admin, port: 7772, targetPort: admin}
