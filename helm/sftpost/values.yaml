# The service's configuration file, as it is outside Kubernetes. It needs `tokens`, or an
# explicit `auth: none`. The chart sets `secretsDir`, `stateDir` and `spoolDir`.
#
# A credential {secret: NAME/KEY} is that key of the existing Secret NAME, which the chart mounts.
#
# `database` holds a postgresql:// URL, and gives all pods one journal. Without it, idempotency keys
# hold only within one pod, and replicas cannot use {seq} or {daySeq}.
#
#   database: {secret: sftpost-database/url}
#   tokens:
#     - {name: billing, token: {secret: sftpost-tokens/billing}}
#   destinations:
#     - id: partner-inbox
#       type: sftp
#       host: sftp.example.com
#       username: acme
#       privateKey: {secret: partner-inbox/ssh-privatekey}
#       hostKey: ssh-ed25519 AAAA...
#       directory: /srv/inbox
config: {}

image:
  # No image is published: build the Dockerfile and push it to your registry.
  repository: sftpost
  tag: "" # by default the chart's appVersion
  digest: "" # wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# Replicas that take HTTP batches. 0 suits an installation that only runs sources.
replicaCount: 3
autoscaling:
  enabled: false
  minReplicas: 3
  maxReplicas: 10
  targetCPUUtilizationPercentage: 70
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# The memory limit and request follow from `config` unless they are set here.
resources:
  requests:
    cpu: 500m

# With a destination of `format: file` or with a `queue`, each replica gets a volume for
# `config.spoolBytes`, which is 8 GiB by default here, or 12 GiB with a queue. It is on the node's
# disk, unless a storage class is named.
spool:
  storageClassName: ""

# How long a pod keeps serving after it was told to stop, while balancers take it out.
# By default 5, or 15 behind an Ingress or a LoadBalancer Service.
preStopSecs: null

service:
  type: ClusterIP
  port: 8080
  annotations: {}

ingress:
  enabled: false
  className: ""
  # Whose annotations set the timeouts and the body size: nginx, haproxy, alb or none.
  controller: nginx
  host: ""
  # /metrics and /docs need no token, so they stay inside the cluster unless listed here.
  paths: [/v1]
  tlsSecretName: ""
  annotations: {} # these win over the chart's

# The one pod that runs `config.sources`, if there are any.
sources:
  resources:
    requests:
      cpu: 250m
  persistence:
    existingClaim: ""
    storageClassName: "" # by default the cluster's
    size: 10Gi # also for the journal, and for Parquet, zip and encrypted files while they are read
  # The Service for the hosted SFTP server, if a source has `type: hosted`. Add each such source's
  # `quotaBytes`, 10 GiB by default, to the size above.
  sftp:
    type: ClusterIP # LoadBalancer or NodePort lets partners outside the cluster connect
    port: 22
    nodePort: null
    loadBalancerSourceRanges: []
    annotations: {}

# These two need the Prometheus Operator's resource types.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  disabled: [] # names of alerts to leave out

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# The rest applies to all pods.
env: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: [] # by default, replicas prefer different nodes
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
