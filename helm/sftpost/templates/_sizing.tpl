{{/* What follows from the configuration. The defaults here repeat the service's own. */}}

{{/* A size, as a number or as text such as "128 MiB", in bytes. */}}
{{- define "sftpost.bytes" -}}
{{- if kindIs "string" . -}}
  {{- $unit := regexFind "[kmgt]i?" (lower .) -}}
  {{- $factors := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
  {{- mulf (regexFind "[0-9.]+" .) (get $factors $unit) | int64 -}}
{{- else -}}
  {{- int64 . -}}
{{- end -}}
{{- end }}

{{/* The first of a list of times that is set (0 counts), rounded up to whole seconds. */}}
{{- define "sftpost.seconds" -}}
{{- $found := list -}}
{{- range . }}{{ if not (kindIs "invalid" .) }}{{ $found = append $found . }}{{ end }}{{ end -}}
{{- first $found | ceil | int64 -}}
{{- end }}

{{/* The memory that a configuration needs, and half as much again for what allocators keep. */}}
{{- define "sftpost.memoryMib" -}}
{{- $mib := 1048576 -}}
{{- $bytes := mul $mib (add 270 (mul 200 (len (.sources | default list)))) -}}
{{- range .destinations -}}
  {{- $bytes = add $bytes (include "sftpost.bytes" (.bufferBytes | default "256 MiB")) -}}
  {{- if hasKey . "queue" -}}
    {{- $bytes = add $bytes (mul 200 $mib) -}}
  {{- else if has .format (list "parquet" "avro" "csv") -}}
    {{- $bytes = add $bytes (mul 2 (include "sftpost.bytes" (.maxObjectBytes | default "64 MiB"))) -}}
  {{- end -}}
{{- end -}}
{{- divf (mulf $bytes 1.5) $mib | ceil | int64 -}}
{{- end }}

{{/* The most that the child process takes which decodes Parquet and Avro bodies. */}}
{{- define "sftpost.decoderMib" -}}
{{- $body := include "sftpost.bytes" (.maxBodyBytes | default "64 MiB") -}}
{{- add 192 (divf (mul 3 $body) 1048576 | ceil | int64) -}}
{{- end }}

{{/* The largest `maxFileBytes` of a configuration, or nothing if it takes no whole files. */}}
{{- define "sftpost.largestFile" -}}
{{- $bytes := 0 -}}
{{- range .destinations -}}
  {{- if eq (toString .format) "file" -}}
    {{- $bytes = max $bytes (include "sftpost.bytes" (.maxFileBytes | default "64 GiB")) -}}
  {{- end -}}
{{- end -}}
{{- if $bytes }}{{ $bytes }}{{ end -}}
{{- end }}

{{/* The spool's volume: `spoolBytes`, 10% for the file system, and 64 MiB that sftpost leaves free. */}}
{{- define "sftpost.spoolSize" -}}
{{- add 64 (divf (mulf (include "sftpost.bytes" .spoolBytes) 1.1) 1048576 | ceil | int64) -}}Mi
{{- end }}

{{/* How long a proxy must wait: for buffer space, the hold, a stall and retries, and 10 s more. */}}
{{- define "sftpost.answerSecs" -}}
{{- $longest := 0 -}}
{{- range .Values.config.destinations -}}
  {{- $hold := include "sftpost.seconds" (list .holdSecs .fileIntervalSecs 3) -}}
  {{- $stall := include "sftpost.seconds" (list .stallAfterSecs 30) -}}
  {{- $retry := include "sftpost.seconds" (list .retryForSecs 30) -}}
  {{- $longest = max $longest (add $stall $hold $stall $retry) -}}
{{- end -}}
{{- add $longest 10 -}}
{{- end }}

{{/* Balancers outside the cluster hear of a stopping pod later than kube-proxy does. */}}
{{- define "sftpost.preStopSecs" -}}
{{- $outside := or .Values.ingress.enabled (eq .Values.service.type "LoadBalancer") -}}
{{- include "sftpost.seconds" (list .Values.preStopSecs (ternary 15 5 $outside)) -}}
{{- end }}
