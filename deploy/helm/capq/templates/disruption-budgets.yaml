{{- range list "broker" "frontend" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "capq.metadata" (list $ . (printf "-%s" .)) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "capq.selector" (list $ .) | nindent 6 }}
{{- end }}
