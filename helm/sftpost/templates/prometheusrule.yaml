{{- if .Values.prometheusRule.enabled }}
{{- $disabled := .Values.prometheusRule.disabled | default list }}
{{- if not (or .Values.replicaCount .Values.autoscaling.enabled) }}
  {{- $disabled = append $disabled "SftpostNoReplicas" }}
{{- end }}
{{- $files := list "files/alerts.yaml" }}
{{- if .Values.config.sources }}
  {{- $files = append $files "files/source-alerts.yaml" }}
{{- end }}
{{- /* The files select the jobs sftpost and sftpost-sources; here, this release's. */}}
{{- $jobs := printf `namespace="%s", job$1"%s` .Release.Namespace (include "sftpost.fullname" .) -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sftpost.metadata" (list . "api") | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- range $files }}
    {{- range ($.Files.Get . | fromYaml).groups }}
    {{- $rules := list }}
    {{- range .rules }}
      {{- if not (has .alert $disabled) }}
        {{- $rules = append $rules (set . "expr" (regexReplaceAll `job(=~?)"sftpost` .expr $jobs)) }}
      {{- end }}
    {{- end }}
    {{- list (set . "rules" $rules) | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
