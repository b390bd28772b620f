{{/* The brokers' capq.yaml: `config`, over the pool of `engines` and what scaling from zero needs. */}}
{{- define "capq.brokerConfig" -}}
{{- $config := deepCopy .Values.config -}}
{{- $engines := .Values.engines -}}
{{- $pools := $config.pools | default dict -}}
{{- if or $engines.service $engines.selector -}}
  {{- $source := dict "service" ($engines.service | default (printf "%s-engines" (include "capq.fullname" .))) -}}
  {{- if and $engines.service $engines.port -}}
    {{- $_ := set $source "port" (toString $engines.port) -}}
  {{- end -}}
  {{- $own := get $pools $engines.pool | default dict -}}
  {{- $_ := set $pools $engines.pool (mergeOverwrite (dict "discovery" (dict "kubernetes" $source)) $own) -}}
{{- end -}}
{{- range $name, $scaled := .Values.keda.scaledObjects -}}
  {{- $pool := $scaled.pool | default $engines.pool -}}
  {{- if not (hasKey $pools $pool) -}}
    {{- fail (printf "keda.scaledObjects.%s: there is no pool %q; set `pool` to one of: %s" $name $pool (keys $pools | sortAlpha | join ", ")) -}}
  {{- end -}}
  {{- if not $scaled.minReplicaCount -}}
    {{- $waits := dict "when_down" "wait" -}}
    {{- if not (dig "defaults" "timeouts" "queue" "" $config) -}}
      {{- $_ := set $waits "timeouts" (dict "queue" "15m") -}}
    {{- end -}}
    {{- $_ := set $pools $pool (mergeOverwrite $waits (get $pools $pool | default dict)) -}}
  {{- end -}}
{{- end -}}
{{- $broker := dict "host" .Values.listenOn "admin_host" .Values.listenOn "admin_port" 7772 -}}
{{- if .Values.keda.scaledObjects -}}
  {{- $_ := set $broker "scaler_port" 7773 -}}
{{- end -}}
{{- $_ := set $config "broker" (mergeOverwrite $broker ($config.broker | default dict)) -}}
{{- $_ := set $config "pools" $pools -}}
{{- omit $config "frontend" | toYaml -}}
{{- end -}}

{{- define "capq.frontendConfig" -}}
{{- $own := dict "host" .Values.listenOn "broker" (printf "%s-broker:7771" (include "capq.fullname" .)) -}}
{{- $_ := set $own "drain_delay" .Values.frontend.drainDelaySeconds -}}
{{- $_ := set $own "drain_timeout" .Values.frontend.drainTimeoutSeconds -}}
{{- /* Each pod would have files of its own, and lose them when it ends. */ -}}
{{- if not (dig "frontend" "batches" "store" "" .Values.config) -}}
  {{- $_ := set $own "batches" (dict "serve" "never") -}}
{{- end -}}
{{- dict "frontend" (mergeOverwrite $own (deepCopy (.Values.config.frontend | default dict))) | toYaml -}}
{{- end -}}
