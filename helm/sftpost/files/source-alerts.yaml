# Prometheus alerts for the process that runs sources, scraped as the job `sftpost-sources`.
# Each has a section of the same name in docs/runbook.md.
groups:
  - name: sftpost-sources
    rules:
      - alert: SftpostSourcesNotRunning
        expr: absent(up{job="sftpost-sources"} == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The process that reads sources is not running.
          runbook: docs/runbook.md#sftpostsourcesnotrunning

      - alert: SftpostSourceDown
        expr: sftpost_source_up{job="sftpost-sources"} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The server of source {{ $labels.source }} cannot be read."
          runbook: docs/runbook.md#sftpostsourcedown

      - alert: SftpostSourceLate
        expr: sftpost_source_late{job="sftpost-sources"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} expected a file, and none has arrived."
          runbook: docs/runbook.md#sftpostsourcelate

      # The counter covers files that onFailure has moved away, which the gauge no longer counts.
      - alert: SftpostSourceFileFailed
        expr: |
          max without (outcome) (
            sftpost_source_failed_files{job="sftpost-sources"} > 0
            or increase(sftpost_source_files_total{job="sftpost-sources", outcome="failed"}[1h]) > 0
            or (sftpost_source_files_total{job="sftpost-sources", outcome="failed"} > 0
              unless sftpost_source_files_total{job="sftpost-sources", outcome="failed"} offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} has a file that it could not deliver."
          runbook: docs/runbook.md#sftpostsourcefilefailed

      - alert: SftpostSourceStuck
        expr: |
          sftpost_source_pending_bytes{job="sftpost-sources"} > 0
          and rate(sftpost_source_records_total{job="sftpost-sources"}[15m]) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} has files waiting and delivers nothing."
          runbook: docs/runbook.md#sftpostsourcestuck

      - alert: SftpostAccountFull
        expr: |
          sftpost_hosted_used_bytes{job="sftpost-sources"} / sftpost_hosted_quota_bytes{job="sftpost-sources"} > 0.9
          or sftpost_hosted_entries{job="sftpost-sources"} / sftpost_hosted_entry_limit{job="sftpost-sources"} > 0.9
          or increase(sftpost_hosted_no_room_total{job="sftpost-sources"}[1h]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The account of source {{ $labels.source }} is nearly full, or has refused an upload."
          runbook: docs/runbook.md#sftpostaccountfull
