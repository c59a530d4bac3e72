{{/* Short enough to stay a legal name with "-dashboard" after it. */}}
{{- define "sftpost.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-sftpost" .Release.Name) (contains "sftpost" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{/* The templates below take (list $ COMPONENT). The pods' components are "api" and "sources". */}}
{{- define "sftpost.name" -}}
{{- include "sftpost.fullname" (first .) }}{{ if ne (last .) "api" }}-{{ last . }}{{ end -}}
{{- end }}

{{- define "sftpost.selector" -}}
app.kubernetes.io/name: sftpost
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The body of `metadata`. It ends inside `labels`, so that a caller can add more. */}}
{{- define "sftpost.metadata" -}}
{{- $root := first . -}}
name: {{ include "sftpost.name" . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "sftpost.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ $root.Chart.Name }}-{{ $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The components that have pods, separated by spaces. */}}
{{- define "sftpost.components" -}}
api{{ if .Values.config.sources }} sources{{ end }}
{{- end }}

{{/* "true" if a configuration has a hosted source, or else nothing. */}}
{{- define "sftpost.hasHostedSource" -}}
{{- $types := list -}}
{{- range .sources }}{{ $types = append $types .type }}{{ end -}}
{{- if has "hosted" $types }}true{{ end -}}
{{- end }}
