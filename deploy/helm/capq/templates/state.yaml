{{- if ne .Values.store.kind "sqlite" }}
# The brokers fill these in. They are made here because RBAC cannot limit `create` to a name.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "capq.metadata" (list . "broker" "") | nindent 2 }}
---
# Run-time changes to pools, which may hold replicas' keys.
apiVersion: v1
kind: Secret
metadata:
  {{- include "capq.metadata" (list . "broker" "-changes") | nindent 2 }}
type: Opaque
{{- else if not .Values.store.sqlite.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "capq.metadata" (list . "broker" "-store") | nindent 2 }}
  # Usage and keys outlive `helm uninstall`.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.sqlite.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.store.sqlite.size }}}
{{- end }}
