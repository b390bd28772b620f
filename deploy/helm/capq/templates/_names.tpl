{{/* The start of each object's name. It leaves room for the longest ending. */}}
{{- define "capq.fullname" -}}
{{- $name := .Values.nameOverride | default .Chart.Name -}}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{- .Values.fullnameOverride | default $joined | trunc 54 | trimSuffix "-" -}}
{{- end -}}

{{- define "capq.tokens" -}}
{{- .Values.existingSecret | default (printf "%s-tokens" (include "capq.fullname" .)) -}}
{{- end -}}

{{- define "capq.account" -}}
{{- .Values.serviceAccount.name | default (printf "%s-broker" (include "capq.fullname" .)) -}}
{{- end -}}

{{/*
Takes (list $ COMPONENT). A Deployment's selector cannot change, so this is the one of the manifests of 0.2.0.
The full name keeps two releases apart.
*/}}
{{- define "capq.selector" -}}
app.kubernetes.io/name: {{ include "capq.fullname" (first .) | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* Takes (list $ COMPONENT ENDING), and gives an object's name, namespace and labels. */}}
{{- define "capq.metadata" -}}
{{- $ := first . -}}
name: {{ print (include "capq.fullname" $) (last .) | quote }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "capq.selector" (initial .) | nindent 2 }}
  app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end -}}
