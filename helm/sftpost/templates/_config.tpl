{{/*
One component's configuration file, as JSON. Takes (list $ COMPONENT).
The scaled tier gets no sources. The sources' pod gets only the destinations that they feed.
*/}}
{{- define "sftpost.config" -}}
{{- $config := deepCopy (first .).Values.config -}}
{{- $_ := set $config "secretsDir" "/run/sftpost" -}}
{{- if eq (last .) "api" -}}
  {{- $_ := unset $config "sources" -}}
  {{- $_ := unset $config "server" -}}
  {{- range $config.tokens -}}
    {{- /* Emptied, not removed: a token with no list at all may use everything. */ -}}
    {{- if .sources }}{{ $_ := set . "sources" list }}{{ end -}}
  {{- end -}}
{{- else -}}
  {{- $_ := set $config "stateDir" "/var/lib/sftpost/state" -}}
  {{- if include "sftpost.hasHostedSource" $config -}}
    {{- $_ := set $config "server" (merge (dict "host" "0.0.0.0" "port" 2222) ($config.server | default dict)) -}}
  {{- end -}}
  {{- $fed := list -}}
  {{- range $config.sources -}}
    {{- $fed = append $fed .destination -}}
    {{- range (.controlFiles).tables }}{{ $fed = append $fed .destination }}{{ end -}}
  {{- end -}}
  {{- $kept := list -}}
  {{- range $config.destinations -}}
    {{- if has .id $fed }}{{ $kept = append $kept . }}{{ end -}}
  {{- end -}}
  {{- $_ := set $config "destinations" $kept -}}
  {{- range $token := $config.tokens -}}
    {{- if $token.destinations -}}
      {{- $reached := list -}}
      {{- range $token.destinations -}}
        {{- if has . $fed }}{{ $reached = append $reached . }}{{ end -}}
      {{- end -}}
      {{- $_ := set $token "destinations" $reached -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if not $config.database }}{{ include "sftpost.fitJournal" (append . $config) }}{{ end -}}
{{- $hasQueue := false -}}
{{- range $config.destinations }}{{ $hasQueue = or $hasQueue (hasKey . "queue") }}{{ end -}}
{{- if or $hasQueue (include "sftpost.largestFile" $config) -}}
  {{- $_ := set $config "spoolDir" "/var/spool/sftpost" -}}
  {{- /* The service's own default, 128 GiB, would fit on few nodes. A full queue has 10 GiB. */ -}}
  {{- $_ := set $config "spoolBytes" ($config.spoolBytes | default (ternary "12 GiB" "8 GiB" $hasQueue)) -}}
{{- end -}}
{{- range $config.destinations -}}
  {{- if (.controlFile).lines }}{{ include "sftpost.numberLines" .controlFile }}{{ end -}}
{{- end -}}
{{- regexReplaceAll `"~line\d{4}~` (toPrettyJson $config) `"` -}}
{{- end }}

{{/*
A control file's lines are an ordered map, but Helm sorts every map. So the values give a list,
which this turns into a map whose keys start with their place. Printing takes the numbers off.
*/}}
{{- define "sftpost.numberLines" -}}
{{- $numbered := dict -}}
{{- range $index, $line := ternary .lines (list .lines) (kindIs "slice" .lines) -}}
  {{- if ne (len $line) 1 -}}
    {{- fail "controlFile.lines: Helm would sort these; give a list with one line in each item, as in [{first: a}, {second: b}]" -}}
  {{- end -}}
  {{- range $key, $value := $line }}{{ $_ := set $numbered (printf "~line%04d~%s" $index $key) $value }}{{ end -}}
{{- end -}}
{{- $_ := set . "lines" $numbered -}}
{{- end }}

{{/* The Secrets that a configuration's {secret: ...} credentials name, as a JSON list. */}}
{{- define "sftpost.secrets" -}}
{{- $names := list -}}
{{- range regexFindAll `\{"secret":"[^"]*"(,"version":[^,{}]+)?\}` (toJson .) -1 -}}
  {{- $credential := fromJson . -}}
  {{- $key := ternary (printf "/%v" $credential.version) "" (hasKey $credential "version") -}}
  {{- if not (regexMatch `^[a-z0-9][a-z0-9.-]*/[\w.-]+$` (print $credential.secret $key)) -}}
    {{- fail "config: a {secret: ...} credential must name a Secret and its key, as in {secret: partner-inbox/ssh-privatekey}" -}}
  {{- end -}}
  {{- $names = append $names (splitList "/" $credential.secret | first) -}}
{{- end -}}
{{- $names | uniq | sortAlpha | toJson -}}
{{- end }}

{{/* Stops an installation that would be open to everyone, or would publish a secret. */}}
{{- define "sftpost.check" -}}
{{- $config := .Values.config -}}
{{- if not (or $config.tokens $config.auth) -}}
  {{- fail "config.tokens: list at least one token, or set config.auth to none to let everyone who reaches the Service write to your partners" -}}
{{- end -}}
{{- if and $config.tokens $config.auth -}}
  {{- fail "config.auth: cannot be none when there are tokens" -}}
{{- end -}}
{{- if not $config.destinations -}}
  {{- fail "config.destinations: must list at least one destination" -}}
{{- end -}}
{{- range list "secretsDir" "stateDir" "spoolDir" -}}
  {{- if hasKey $config . }}{{ fail (printf "config.%s: is set by the chart; remove it" .) }}{{ end -}}
{{- end -}}
{{- range list "host" "port" -}}
  {{- if hasKey ($config.server | default dict) . -}}
    {{- fail (printf "config.server.%s: is set by the chart; remove it, and see sources.sftp" .) -}}
  {{- end -}}
{{- end -}}
{{- include "sftpost.checkCredentials" (list . "config.server" ($config.server | default dict)) -}}
{{- include "sftpost.checkDurable" . -}}
{{- include "sftpost.checkCredentials" (list . "config" $config) -}}
{{- range $section := list "tokens" "destinations" "sources" -}}
  {{- range $index, $entry := get $config $section | default list -}}
    {{- $place := printf "config.%s[%d]" $section $index -}}
    {{- include "sftpost.checkCredentials" (list $ $place $entry) -}}
    {{- range $group := list "jumpHost" "proxy" "encrypt" "decrypt" "controlFiles" -}}
      {{- with get $entry $group -}}
        {{- include "sftpost.checkCredentials" (list $ (print $place "." $group) .) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Text where a credential belongs must name a variable of the pod. Takes (list $ PLACE SETTINGS). */}}
{{- define "sftpost.checkCredentials" -}}
{{- $values := (first .).Values -}}
{{- $place := index . 1 -}}
{{- $variables := list -}}
{{- range $values.env }}{{ $variables = append $variables .name }}{{ end -}}
{{- range $name, $given := pick (last .) "token" "password" "privateKey" "passphrase" "certificate" "signWith" "apiKey" "database" -}}
  {{- $mayBeImported := and $values.envFrom (regexMatch `^[A-Z_][A-Z0-9_]*$` (toString $given)) -}}
  {{- if and $given (not (or (kindIs "map" $given) (has $given $variables) $mayBeImported)) -}}
    {{- fail (printf "%s.%s: must be {secret: NAME/KEY}, or a variable from env or (in capitals) from envFrom, never the secret itself" $place $name) -}}
  {{- end -}}
{{- end -}}
{{- end }}
