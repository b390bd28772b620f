{{- if .Values.podMonitor.enabled }}
{{- range list "broker" "frontend" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- $metadata := include "capq.metadata" (list $ . (printf "-%s" .)) | fromYaml }}
  {{- merge $metadata (dict "labels" $.Values.podMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "capq.selector" (list $ .) | nindent 6 }}
  podMetricsEndpoints:
    - interval: {{ $.Values.podMonitor.interval }}
      {{- if eq . "broker" }}
      port: admin
      authorization:
        credentials: {name: {{ include "capq.tokens" $ | quote }}, key: read-token}
      {{- else }}
      port: http
      {{- end }}
{{- end }}
{{- end }}
