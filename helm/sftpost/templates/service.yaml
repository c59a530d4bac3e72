{{- range include "sftpost.components" . | splitList " " }}
{{- $isApi := eq . "api" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sftpost.metadata" (list $ .) | nindent 2 }}
  {{- if and $isApi $.Values.service.annotations }}
  annotations:
    {{- toYaml $.Values.service.annotations | nindent 4 }}
  {{- end }}
spec:
  type: {{ ternary $.Values.service.type "ClusterIP" $isApi }}
  selector:
    {{- include "sftpost.selector" (list $ .) | nindent 4 }}
  ports:
    - {name: http, port: {{ $.Values.service.port }}, targetPort: http, appProtocol: http}
{{- end }}
