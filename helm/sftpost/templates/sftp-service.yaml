{{- if include "sftpost.hasHostedSource" .Values.config }}
{{- with .Values.sources.sftp -}}
# A Service of its own, so that exposing SFTP does not expose the pod's HTTP port.
apiVersion: v1
kind: Service
metadata:
  {{- include "sftpost.metadata" (list $ "sftp") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .type }}
  {{- if ne .type "ClusterIP" }}
  # Keeps the partner's address, which allowFrom and the limits on sign-ins go by.
  externalTrafficPolicy: Local
  {{- end }}
  {{- if and (eq .type "LoadBalancer") .loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson .loadBalancerSourceRanges }}
  {{- end }}
  selector:
    {{- include "sftpost.selector" (list $ "sources") | nindent 4 }}
  ports:
    - name: sftp
      port: {{ .port }}
      targetPort: sftp
      {{- if and (ne .type "ClusterIP") .nodePort }}
      nodePort: {{ .nodePort }}
      {{- end }}
{{- end }}
{{- end }}
