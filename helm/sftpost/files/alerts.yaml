# Prometheus alerts for the scrape jobs `sftpost` and `sftpost-sources`.
# Each has a section of the same name in docs/runbook.md.
groups:
  - name: sftpost
    rules:
      - alert: SftpostNoReplicas
        expr: absent(up{job="sftpost"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No sftpost replica is running, so no batch is taken.
          runbook: docs/runbook.md#sftpostnoreplicas

      - alert: SftpostReplicaDown
        expr: up{job="sftpost"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.instance }} does not answer."
          runbook: docs/runbook.md#sftpostreplicadown

      - alert: SftpostRestarting
        expr: changes(process_start_time_seconds{job=~"sftpost(-sources)?"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting."
          runbook: docs/runbook.md#sftpostrestarting

      # A queue is there for outages, so it raises SftpostQueueOverdue instead.
      - alert: SftpostDestinationDown
        expr: |
          min by (namespace, job, destination) (sftpost_destination_up{job=~"sftpost(-sources)?"}) == 0
          unless on (namespace, job, destination) sftpost_queue_limit_bytes{job=~"sftpost(-sources)?"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "At least one replica cannot write to {{ $labels.destination }}."
          runbook: docs/runbook.md#sftpostdestinationdown

      # 20 minutes outlast the longest pause between sign-ins.
      - alert: SftpostDestinationRefuses
        expr: |
          sum by (namespace, job, destination, cause) (
            increase(sftpost_failures_total{job=~"sftpost(-sources)?", cause=~"host_key|sign_in|permission|no_directory|unconfirmed"}[20m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} fails with {{ $labels.cause }}, which retries will not cure."
          runbook: docs/runbook.md#sftpostdestinationrefuses

      - alert: SftpostBatchesFailing
        expr: |
          sum by (namespace, job, destination) (rate(sftpost_batches_total{job=~"sftpost(-sources)?", outcome=~"failed|no_room"}[5m]))
          / sum by (namespace, job, destination) (rate(sftpost_batches_total{job=~"sftpost(-sources)?"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the batches for {{ $labels.destination }} get 429 or 503."
          runbook: docs/runbook.md#sftpostbatchesfailing

      - alert: SftpostDataRefused
        expr: |
          sum by (namespace, job, destination) (increase(sftpost_batches_total{job=~"sftpost(-sources)?", outcome="refused"}[15m])) > 0
          or sum by (namespace, job, destination) (increase(sftpost_records_rejected_total{job=~"sftpost(-sources)?"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} refuses batches or records, which shippers then drop."
          runbook: docs/runbook.md#sftpostdatarefused

      - alert: SftpostStalls
        expr: sum by (namespace, job, destination) (increase(sftpost_stalls_total{job=~"sftpost(-sources)?"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The server of {{ $labels.destination }} keeps leaving calls unanswered."
          runbook: docs/runbook.md#sftpoststalls

      # Not the sources' pod, where a backlog fills the buffer by design.
      - alert: SftpostBufferFull
        expr: |
          max by (namespace, job, destination) (
            avg_over_time(sftpost_buffer_bytes{job="sftpost"}[5m]) / sftpost_buffer_limit_bytes{job="sftpost"}
          ) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A replica's buffer for {{ $labels.destination }} stays over 80% full."
          runbook: docs/runbook.md#sftpostbufferfull

      # A destination that takes records and has no queue has the limit 0.
      - alert: SftpostSpoolFull
        expr: |
          max by (namespace, job, destination) (
            avg_over_time(sftpost_spool_bytes{job="sftpost"}[5m]) / (sftpost_spool_limit_bytes{job="sftpost"} > 0)
          ) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A replica's spool for {{ $labels.destination }} stays over 80% full."
          runbook: docs/runbook.md#sftpostspoolfull

      # Replicas see the same files, so their counts are not added. Two hours span two sweeps.
      - alert: SftpostOrphans
        expr: max by (namespace, destination) (sftpost_orphaned_temp_files{job=~"sftpost(-sources)?"}) > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} temporary files are left on the server of {{ $labels.destination }}."
          runbook: docs/runbook.md#sftpostorphans

      - alert: SftpostPossibleDuplicates
        expr: sum by (namespace, job, destination) (increase(sftpost_possible_duplicate_records_total{job=~"sftpost(-sources)?"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} may have received some records twice."
          runbook: docs/runbook.md#sftpostpossibleduplicates

      - alert: SftpostJournalDown
        expr: min by (namespace, job) (sftpost_journal_up{job=~"sftpost(-sources)?"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: At least one replica cannot write the journal, so requests with a key get 503.
          runbook: docs/runbook.md#sftpostjournaldown

      - alert: SftpostJournalMissed
        expr: sum by (namespace, job, destination) (increase(sftpost_journal_missed_deliveries_total{job=~"sftpost(-sources)?"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The journal may lack some deliveries to {{ $labels.destination }}."
          runbook: docs/runbook.md#sftpostjournalmissed

      # Not its size: a journal at maxBytes is healthy while it has old deliveries to remove.
      - alert: SftpostJournalFull
        expr: max by (namespace, job) (max_over_time(sftpost_journal_full{job=~"sftpost(-sources)?"}[5m])) == 1
        labels: {severity: critical}
        annotations:
          summary: The journal is full, so requests with a new key get 429.
          runbook: docs/runbook.md#sftpostjournalfull

      - alert: SftpostJournalSlow
        expr: |
          histogram_quantile(0.9,
            sum by (namespace, job, le) (rate(sftpost_journal_commit_seconds_bucket{job=~"sftpost(-sources)?"}[5m]))
          ) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of the journal's commits take more than 0.5 s.
          runbook: docs/runbook.md#sftpostjournalslow

      - alert: SftpostTakeovers
        expr: sum by (namespace) (increase(sftpost_journal_takeovers_total{job=~"sftpost(-sources)?"}[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Replicas keep crashing, pausing or losing the database.
          runbook: docs/runbook.md#sftposttakeovers

      # Replicas with one database see the same deliveries, so their counts are not added.
      - alert: SftpostUnconfirmedDeliveries
        expr: max by (namespace, destination) (sftpost_unconfirmed_deliveries{job=~"sftpost(-sources)?"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "An admin must say whether {{ $value }} deliveries to {{ $labels.destination }} arrived."
          runbook: docs/runbook.md#sftpostunconfirmeddeliveries

      # Not the oldest delivery's age: with a schedule, data waits for days by design.
      - alert: SftpostQueueOverdue
        expr: max by (namespace, destination) (sftpost_queue_overdue_seconds{job=~"sftpost(-sources)?"}) > 3600
        labels: {severity: critical}
        annotations:
          summary: "Queued data for {{ $labels.destination }} is {{ $value | humanizeDuration }} late."
          runbook: docs/runbook.md#sftpostqueueoverdue

      - alert: SftpostQueueStuck
        expr: max by (namespace, destination) (sftpost_queue_stuck_files{job=~"sftpost(-sources)?"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} queued files for {{ $labels.destination }} cannot land until someone acts."
          runbook: docs/runbook.md#sftpostqueuestuck

      # The sources' pod has only some of the destinations, so every process must see it stranded.
      - alert: SftpostQueueStranded
        expr: min by (namespace, destination) (sftpost_queue_stranded{job=~"sftpost(-sources)?"}) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Data is queued for an address that {{ $labels.destination }} no longer has."
          runbook: docs/runbook.md#sftpostqueuestranded

      - alert: SftpostQueueFull
        expr: |
          max by (namespace, destination) (
            sftpost_queue_bytes{job=~"sftpost(-sources)?"} / (sftpost_queue_limit_bytes{job=~"sftpost(-sources)?"} > 0)
          ) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.destination }} is over 80% full."
          runbook: docs/runbook.md#sftpostqueuefull
