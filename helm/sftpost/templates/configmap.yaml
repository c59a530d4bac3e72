{{- include "sftpost.check" . }}
{{- range include "sftpost.components" . | splitList " " }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sftpost.metadata" (list $ .) | nindent 2 }}
data:
  config.json: |
    {{- include "sftpost.config" (list $ .) | nindent 4 }}
{{- end }}
