{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $wait := include "sftpost.answerSecs" . }}
{{- $body := include "sftpost.bytes" (.Values.config.maxBodyBytes | default "64 MiB") }}
{{- $largestFile := include "sftpost.largestFile" .Values.config }}
{{- if $largestFile }}
  {{- /* A whole file's response comes after its upload to the partner, which has no time limit. */}}
  {{- $wait = max $wait (ternary 600 3600 (eq $ingress.controller "alb")) | toString }}
  {{- $body = max $body $largestFile | toString }}
{{- end }}
{{- $annotations := dict }}
{{- if eq $ingress.controller "nginx" }}
  {{- $annotations = dict
    "nginx.ingress.kubernetes.io/proxy-read-timeout" $wait
    "nginx.ingress.kubernetes.io/proxy-send-timeout" $wait
    "nginx.ingress.kubernetes.io/proxy-body-size" $body }}
  {{- if $largestFile }}
    {{- $_ := set $annotations "nginx.ingress.kubernetes.io/proxy-request-buffering" "off" }}
  {{- end }}
{{- else if eq $ingress.controller "haproxy" }}
  {{- $annotations = dict "haproxy.org/timeout-server" (print $wait "s") }}
{{- else if eq $ingress.controller "alb" }}
  {{- if ge (int $wait) 620 }}
    {{- fail (printf "ingress: an answer may take %s s, but an ALB's idle timeout must stay below the service's keep-alive of 620 s; lower holdSecs or retryForSecs" $wait) }}
  {{- end }}
  {{- $annotations = dict
    "alb.ingress.kubernetes.io/load-balancer-attributes" (print "idle_timeout.timeout_seconds=" $wait)
    "alb.ingress.kubernetes.io/healthcheck-path" "/readyz"
    "alb.ingress.kubernetes.io/target-type" "ip" }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "sftpost.metadata" (list . "api") | nindent 2 }}
  annotations:
    {{- mergeOverwrite $annotations $ingress.annotations | toYaml | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ required "ingress.host: is required" $ingress.host | quote }}
      http:
        paths:
          {{- $routes := dict }}
          {{- if and .Values.config.sources (or (has "/v1" $ingress.paths) (has "/" $ingress.paths)) }}
            {{- $_ := set $routes "/v1/sources" "sources" }}
          {{- end }}
          {{- range $ingress.paths }}
            {{- $_ := set $routes . (ternary "sources" "api" (hasPrefix "/v1/sources" .)) }}
          {{- end }}
          {{- /* Longer paths first, for controllers that take the first match. */}}
          {{- range keys $routes | sortAlpha | reverse }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "sftpost.name" (list $ (get $routes .)) }}
                port: {name: http}
          {{- end }}
{{- end }}
