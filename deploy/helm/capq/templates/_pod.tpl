{{/* What brokers' and frontends' pods have in common. Each takes (list $ COMPONENT). */}}

{{- define "capq.podMetadata" -}}
{{- $ := first . -}}
{{- $own := get $.Values (last .) -}}
labels:
  {{- merge (include "capq.selector" . | fromYaml) $own.podLabels | toYaml | nindent 2 }}
annotations:
  # So that a changed configuration replaces the pods.
  checksum/config: {{ include (printf "capq.%sConfig" (last .)) $ | sha256sum | quote }}
  {{- with $own.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{- define "capq.podSpec" -}}
{{- $ := first . -}}
{{- $selector := include "capq.selector" . -}}
# A Service named capq would otherwise set CAPQ_PORT and the like, which are capq's own variables.
enableServiceLinks: false
securityContext:
  {{- toYaml $.Values.podSecurityContext | nindent 2 }}
topologySpreadConstraints:
  {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- $selector | nindent 8 }}
    matchLabelKeys: [pod-template-hash]
  {{- end }}
{{- $placing := pick (get $.Values (last .)) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- range $key, $value := set $placing "imagePullSecrets" $.Values.imagePullSecrets }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "capq.container" -}}
{{- $ := first . -}}
name: {{ last . }}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
resources:
  {{- (get $.Values (last .)).resources | toYaml | nindent 2 }}
securityContext:
  {{- toYaml $.Values.securityContext | nindent 2 }}
{{- end -}}

{{/* Goes on with a list from the values, which may be empty. */}}
{{- define "capq.more" -}}
{{- with . }}{{ toYaml . }}{{ end -}}
{{- end -}}
