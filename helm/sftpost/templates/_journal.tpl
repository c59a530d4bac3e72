{{/* Without `config.database`, each pod has a journal of its own, in a SQLite file. */}}

{{/* The disk that a journal of this `maxBytes` needs, with its write-ahead log, in MiB. */}}
{{- define "sftpost.journalMib" -}}
{{- add 64 (divf (mulf (include "sftpost.bytes" (. | default "1 GiB")) 1.25) 1048576 | ceil | int64) -}}
{{- end }}

{{/*
Keeps `journal.maxBytes` within the disk that a pod may use: a full volume stops the sources, and a
pod past its limit is evicted. Takes (list $ COMPONENT CONFIG), and changes CONFIG.
*/}}
{{- define "sftpost.fitJournal" -}}
{{- $values := (first .).Values -}}
{{- $config := last . -}}
{{- $setting := "resources.limits.ephemeral-storage" -}}
{{- $disk := get (($values.resources).limits | default dict) "ephemeral-storage" -}}
{{- if ne (index . 1) "api" -}}
  {{- $setting = "sources.persistence.size" -}}
  {{- $disk = ternary "" $values.sources.persistence.size (not (empty $values.sources.persistence.existingClaim)) -}}
{{- end -}}
{{- if and $disk (or (not (kindIs "string" $disk)) (regexMatch `^[0-9.]+([kMGT]i?)?$` (toString $disk))) -}}
  {{- $mib := div (include "sftpost.bytes" $disk) 1048576 -}}
  {{- with ($config.journal).maxBytes -}}
    {{- $needed := include "sftpost.journalMib" . | int64 -}}
    {{- if gt $needed $mib -}}
      {{- fail (printf "config.journal.maxBytes: needs %dMi of disk; lower it, or raise %s" $needed $setting) -}}
    {{- end -}}
  {{- else -}}
    {{- if lt $mib 4096 -}}
      {{- $_ := set $config "journal" (set ($config.journal | default dict) "maxBytes" (printf "%d MiB" (max 1 (div $mib 4)))) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* A replica's own database ends with its pod, so even one replica would repeat numbers or lose a queue. */}}
{{- define "sftpost.checkDurable" -}}
{{- if and (or .Values.replicaCount .Values.autoscaling.enabled) (not .Values.config.database) -}}
  {{- range $index, $destination := .Values.config.destinations -}}
    {{- if hasKey $destination "queue" -}}
      {{- fail (printf "config.destinations[%d].queue: needs config.database, as in {secret: sftpost-database/url}; without it, what a pod has queued would be lost with the pod" $index) -}}
    {{- end -}}
    {{- range $name, $given := pick $destination "prefix" "fileName" "entryName" "preamble" "trailer" "controlFile" -}}
      {{- with regexFind `\{(seq|daySeq)(:[^{}]*)?\}` (toJson $given | replace "{{" " ") -}}
        {{- fail (printf "config.destinations[%d].%s: %s needs config.database, as in {secret: sftpost-database/url}; without it, each new pod would count from 1" $index $name .) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}
