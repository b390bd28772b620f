{{- /* Values that the schema accepts, but that cannot work, would lose usage or would let strangers in. */ -}}
{{- $store := .Values.store -}}
{{- if and (eq $store.kind "sqlite") (gt (int .Values.broker.replicaCount) 1) -}}
  {{- fail "several brokers cannot share SQLite. Set store.kind to postgres, or to none to keep no usage" -}}
{{- end -}}
{{- if ne (eq $store.kind "postgres") (not (empty $store.postgres.existingSecret)) -}}
  {{- fail "store.kind=postgres and store.postgres.existingSecret go together" -}}
{{- end -}}
{{- if and .Values.engines.service .Values.engines.selector -}}
  {{- fail "set engines.service or engines.selector, not both" -}}
{{- end -}}
{{- if not (or .Values.engines.service .Values.engines.selector .Values.config.pools) -}}
  {{- fail "name your model servers' Service, as in --set engines.service=vllm" -}}
{{- end -}}
{{- $isExposed := or .Values.ingress.enabled .Values.httpRoute.enabled (ne .Values.service.type "ClusterIP") -}}
{{- if and $isExposed (not (or .Values.config.tenants .Values.config.issuers .Values.allowAnonymous)) -}}
  {{- fail "anyone outside the cluster could use your models. Add config.tenants, or set allowAnonymous=true" -}}
{{- end -}}
{{- $chartsOwn := dict
  "broker" (list "host" "port" "admin_host" "admin_port" "scaler_port" "token" "read_token" "run_dir" "store" "elect")
  "frontend" (list "host" "port" "broker" "run_dir" "drain_delay" "drain_timeout")
-}}
{{- range $section, $keys := $chartsOwn -}}
  {{- range $keys -}}
    {{- if hasKey (get $.Values.config $section | default dict) . -}}
      {{- fail (printf "the chart sets config.%s.%s itself, from its other values" $section .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
