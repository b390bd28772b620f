{{- if .Values.keda.scaledObjects }}
# Only the leader accepts connections on this port, and KEDA tries again until one reaches it. The Service is
# not headless, since gRPC would wait up to 2 minutes before it tried a former standby's address again.
apiVersion: v1
kind: Service
metadata:
  {{- include "capq.metadata" (list . "broker" "-scaler") | nindent 2 }}
spec:
  selector:
    {{- include "capq.selector" (list . "broker") | nindent 4 }}
  ports:
    - {name: scaler, port: 7773, targetPort: scaler, appProtocol: tcp}
{{- end }}
{{- range $name, $scaled := .Values.keda.scaledObjects }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- $metadata := include "capq.metadata" (list $ "engines" "") | fromYaml }}
  {{- $_ := set $metadata "namespace" (.namespace | default $.Release.Namespace) }}
  {{- set $metadata "name" $name | toYaml | nindent 2 }}
spec:
  scaleTargetRef: {kind: {{ .kind | default "Deployment" }}, name: {{ quote $name }}}
  minReplicaCount: {{ .minReplicaCount | default 0 }}
  maxReplicaCount: {{ .maxReplicaCount }}
  cooldownPeriod: {{ dig "cooldownPeriod" 600 $scaled }}
  # A request keeps its pool active for 30 s, so no poll can miss one.
  pollingInterval: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- .behavior | default $.Values.keda.behavior | toYaml | nindent 8 }}
  triggers:
    - type: external-push
      metricType: AverageValue
      metadata:
        scalerAddress: {{ include "capq.fullname" $ }}-scaler.{{ $.Release.Namespace }}.svc:7773
        pool: {{ .pool | default $.Values.engines.pool | quote }}
        {{- with .role }}
        role: {{ . }}
        {{- end }}
{{- end }}
