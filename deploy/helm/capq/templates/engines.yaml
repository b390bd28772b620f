{{- with .Values.engines.selector }}
# The brokers find the model servers in its EndpointSlices.
apiVersion: v1
kind: Service
metadata:
  {{- include "capq.metadata" (list $ "engines" "-engines") | nindent 2 }}
spec:
  selector: {{ toJson . }}
  ports:
    - {name: http, port: 8000, targetPort: {{ $.Values.engines.port | default 8000 }}}
{{- end }}
