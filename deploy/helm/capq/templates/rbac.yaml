{{- $name := include "capq.fullname" . }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata := include "capq.metadata" (list . "broker" "") | fromYaml }}
  {{- set $metadata "name" (include "capq.account" .) | toYaml | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $namespaces := list .Release.Namespace }}
{{- range (include "capq.brokerConfig" . | fromYaml).pools }}
  {{- $namespaces = dig "discovery" "kubernetes" "namespace" "" (. | default dict) | append $namespaces }}
{{- end }}
{{- range $namespaces | compact | uniq }}
{{- $isOwn := eq . $.Release.Namespace }}
{{- /* Releases of one name in two namespaces may both look into a third. */}}
{{- $ending := $isOwn | ternary "-broker" (printf "-broker-%s" $.Release.Namespace) }}
{{- $metadata := set (include "capq.metadata" (list $ "broker" $ending) | fromYaml) "namespace" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- if and $isOwn (ne $.Values.store.kind "sqlite") }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ quote $name }}]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}-changes]
    verbs: [get, update]
  {{- end }}
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $metadata.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "capq.account" $ | quote }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- end }}
