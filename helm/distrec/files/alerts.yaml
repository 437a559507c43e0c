# infra/ uses these as they are. The chart narrows `namespace`, and puts the release's name in place of `distrec`.
# docs/kubernetes.md says what to do about each.
groups:
  - name: distrec
    rules:
      - alert: DistrecRetrainOverdue
        expr: >-
          time() - max by (namespace, model)
          (distrec_retrain_success_timestamp_seconds{namespace=~".*", job=~"distrec-server"}) > 36 * 3600
        labels: {severity: warning}
        annotations: {summary: "No retraining has reached a verdict for 36 hours"}
      - alert: DistrecRetrainFailed
        expr: >-
          max by (namespace, model)
          (distrec_retrain_verdict{namespace=~".*", job=~"distrec-server", verdict="failed"}) == 1
          or max by (namespace, job_name)
          (kube_job_failed{namespace=~".*", job_name=~"distrec-.+-retrain-.+", condition="true"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The last retraining failed"}
      - alert: DistrecDataStale
        expr: >-
          time() - max by (namespace, model)
          (distrec_newest_event_timestamp_seconds{namespace=~".*", job=~"distrec-server"}) > 3 * 86400
        labels: {severity: warning}
        annotations: {summary: "The newest event that retraining has read is over three days old"}
      - alert: DistrecTrainingStalled
        expr: >-
          time() - max by (namespace, model)
          (distrec_progress_timestamp_seconds{namespace=~".*", job=~"distrec-ray"}) > 3600
        labels: {severity: warning}
        annotations: {summary: "A run has reported no progress for an hour"}
      - alert: DistrecPromotionRefused
        expr: >-
          max by (namespace, model)
          (distrec_retrain_verdict{namespace=~".*", job=~"distrec-server", verdict="refused"}) == 1
        labels: {severity: warning}
        annotations: {summary: "The gate refused the newest version"}
      - alert: DistrecPromotionHeld
        expr: max by (namespace, model) (distrec_promotion_held{namespace=~".*", job=~"distrec-server"}) == 1
        for: 12h
        labels: {severity: warning}
        annotations: {summary: "Promotion has been on hold for 12 hours, since a rollback"}
      - alert: DistrecLoadFailing
        expr: >-
          sum by (namespace, model)
          (increase(distrec_load_failures_total{namespace=~".*", job=~"distrec-server"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A server cannot load the current version or the availability list"}
      - alert: DistrecErrors
        expr: >-
          sum by (namespace, model)
          (rate(distrec_requests_total{namespace=~".*", job=~"distrec-server", status=~"5.."}[5m]))
          / sum by (namespace, model) (rate(distrec_requests_total{namespace=~".*", job=~"distrec-server"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests fail"}
      - alert: DistrecLatency
        expr: >-
          histogram_quantile(0.99, sum by (namespace, model, le)
          (rate(distrec_request_seconds_bucket{namespace=~".*", job=~"distrec-server"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in a hundred takes over half a second"}
