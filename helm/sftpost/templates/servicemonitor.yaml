{{- if .Values.serviceMonitor.enabled }}
{{- range include "sftpost.components" . | splitList " " }}
---
# The operator names the job after the Service, which the alerts rely on.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "sftpost.metadata" (list $ .) | nindent 2 }}
    {{- with $.Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "sftpost.selector" (list $ .) | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ $.Values.serviceMonitor.interval }}}
{{- end }}
{{- end }}
