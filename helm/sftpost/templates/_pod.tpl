{{/* The pod template of a component. Takes (list $ COMPONENT). */}}
{{- define "sftpost.pod" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $isApi := eq (last .) "api" -}}
{{- $file := include "sftpost.config" . -}}
{{- $config := fromJson $file -}}
{{- $secrets := include "sftpost.secrets" $config | fromJsonArray -}}
{{- $preStop := ternary (include "sftpost.preStopSecs" $root) "0" $isApi -}}
{{- $resources := ternary $values.resources $values.sources.resources $isApi | default dict | deepCopy -}}
{{- $needed := include "sftpost.memoryMib" $config -}}
{{- $peak := add $needed (ternary (include "sftpost.decoderMib" $config) "0" $isApi) -}}
{{- $request := dict "memory" (($resources.limits).memory | default (printf "%vMi" $needed)) -}}
{{- $limit := dict "memory" (printf "%vMi" $peak) -}}
{{- $spool := and $config.spoolDir (include "sftpost.spoolSize" $config) -}}
{{- $journal := and $isApi (not $config.database) (include "sftpost.journalMib" ($config.journal).maxBytes) -}}
{{- if and $spool (not $values.spool.storageClassName) -}}
  {{- $_ := set $request "ephemeral-storage" $spool -}}
{{- end -}}
metadata:
  labels:
    {{- merge (include "sftpost.selector" . | fromYaml) $values.podLabels | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/config" (sha256sum $file)) $values.podAnnotations | toYaml | nindent 4 }}
spec:
  automountServiceAccountToken: false
  # A Service named sftpost would set SFTPOST_PORT to a URL.
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $preStop (include "sftpost.seconds" (list $config.shutdownSecs 25)) 5 }}
  securityContext:
    {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- range $name := list "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
  {{- with get $values $name }}
  {{- dict $name . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if and $isApi (not $values.topologySpreadConstraints) }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "sftpost.selector" . | nindent 10 }}
  {{- end }}
  containers:
    - name: sftpost
      {{- with $values.image }}
      image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $root.Chart.AppVersion }}{{ end }}"
      imagePullPolicy: {{ .pullPolicy }}
      {{- end }}
      args: [serve, --config, /etc/sftpost/config.json, --host, 0.0.0.0, --port, "8080"]
      workingDir: /var/lib/sftpost
      {{- range $name := list "env" "envFrom" "securityContext" }}
      {{- with get $values $name }}
      {{- dict $name . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      ports:
        - {name: http, containerPort: 8080}
        {{- if include "sftpost.hasHostedSource" $config }}
        - {name: sftp, containerPort: 2222}
        {{- end }}
      startupProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 2
        failureThreshold: 60
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
      # Patient, since a busy replica holds batches that a restart would fail.
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      {{- if ne $preStop "0" }}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ quote $preStop }}]
      {{- end }}
      resources:
        {{- merge $resources (dict "limits" $limit "requests" $request) | toYaml | nindent 8 }}
      volumeMounts:
        - {name: config, mountPath: /etc/sftpost, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        - {name: tmp, mountPath: /var/tmp}
        {{- if $spool }}
        - {name: spool, mountPath: {{ $config.spoolDir }}}
        {{- end }}
        {{- if $journal }}
        # The default stateDir. To set it would tell the service that a counter is safe there.
        - {name: sftpost-journal, mountPath: /var/lib/sftpost/state}
        {{- end }}
        {{- range $index, $name := $secrets }}
        - {name: secret-{{ $index }}, mountPath: /run/sftpost/{{ $name }}, readOnly: true}
        {{- end }}
        {{- if not $isApi }}
        - {name: state, mountPath: /var/lib/sftpost}
        {{- end }}
        {{- with $values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: config
      configMap: {name: {{ include "sftpost.name" . }}}
    - name: tmp
      emptyDir: {}
    {{- if and $spool $values.spool.storageClassName }}
    - name: spool
      ephemeral:
        volumeClaimTemplate:
          spec:
            accessModes: [ReadWriteOnce]
            storageClassName: {{ quote $values.spool.storageClassName }}
            resources: {requests: {storage: {{ $spool }}}}
    {{- else if $spool }}
    - name: spool
      emptyDir: {sizeLimit: {{ $spool }}}
    {{- end }}
    {{- if $journal }}
    - name: sftpost-journal
      emptyDir: {sizeLimit: {{ $journal }}Mi}
    {{- end }}
    {{- range $index, $name := $secrets }}
    - name: secret-{{ $index }}
      secret: {secretName: {{ quote $name }}, defaultMode: 288} # 0440
    {{- end }}
    {{- if not $isApi }}
    - name: state
      persistentVolumeClaim:
        claimName: {{ $values.sources.persistence.existingClaim | default (include "sftpost.name" .) | quote }}
    {{- end }}
    {{- with $values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
