# Every part of the chart switched on, except the database.
config:
  maxBodyBytes: 32 MB
  shutdownSecs: 40
  tokens:
    - {name: billing, token: {secret: tokens/billing}, destinations: [partner-inbox]}
    - {name: scheduler, token: {secret: tokens/scheduler}, sources: [partner-outbox]}
    - {name: admin, token: ADMIN_TOKEN}
  destinations:
    - id: partner-inbox
      type: sftp
      host: sftp.example.com
      username: acme
      privateKey: {secret: partner-inbox/ssh-privatekey}
      hostKey: SHA256:47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU
      bufferBytes: 1.5 GiB
      fileIntervalSecs: 120
    - id: warehouse
      type: sftp
      host: warehouse.example.com
      username: acme
      privateKey: {secret: warehouse, version: 2}
      hostKey: SHA256:47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU
      format: parquet
      bufferBytes: 134217728
      holdSecs: 0.5
  sources:
    - id: partner-outbox
      type: sftp
      host: sftp.example.com
      username: acme
      privateKey: {secret: partner-outbox/ssh-privatekey}
      hostKey: SHA256:47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU
      paths: [outbox]
      format: ndjson
      minimumAgeSecs: 0
      destination: warehouse
image: {repository: registry.example.com/sftpost, tag: "1.0"}
imagePullSecrets: [{name: registry}]
autoscaling: {enabled: true}
service: {annotations: {example.com/team: exchange}}
ingress: {enabled: true, className: nginx, host: sftpost.example.com, tlsSecretName: tls}
sources: {persistence: {storageClassName: fast, size: 5Gi}}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}, disabled: [SftpostOrphans]}
dashboard: {enabled: true, annotations: {grafana_folder: Exchange}}
env:
  - {name: ADMIN_TOKEN, valueFrom: {secretKeyRef: {name: admin, key: token}}}
envFrom: [{configMapRef: {name: proxy}}]
extraVolumes: [{name: ca, configMap: {name: partner-ca}}]
extraVolumeMounts: [{name: ca, mountPath: /etc/partner-ca, readOnly: true}]
podAnnotations: {example.com/team: exchange}
podLabels: {team: exchange}
serviceAccountName: exchange
priorityClassName: high
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: dedicated, operator: Exists}]
