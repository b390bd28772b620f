{{- range list "broker" "frontend" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "capq.metadata" (list $ . (printf "-%s" .)) | nindent 2 }}
data:
  {{ . }}.yaml: |
    {{- include (printf "capq.%sConfig" .) $ | nindent 4 }}
{{- end }}
