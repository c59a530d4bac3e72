{{- if .Values.config.sources }}
{{- $sources := list . "sources" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sftpost.metadata" $sources | nindent 2 }}
spec:
  # Two readers would deliver every file twice, so the old pod ends before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "sftpost.selector" $sources | nindent 6 }}
  template:
    {{- include "sftpost.pod" $sources | nindent 4 }}
{{- with .Values.sources.persistence }}
{{- if not .existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "sftpost.metadata" $sources | nindent 2 }}
  annotations:
    # Without its positions, a new installation would read every file again.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
{{- end }}
{{- end }}
