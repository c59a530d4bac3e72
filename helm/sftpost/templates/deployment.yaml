{{- $api := list . "api" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sftpost.metadata" $api | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  # A new replica is ready before an old one stops, so a bad configuration replaces none.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "sftpost.selector" $api | nindent 6 }}
  template:
    {{- include "sftpost.pod" $api | nindent 4 }}
