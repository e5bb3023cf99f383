groups:
  - name: whyserve
    rules:
      # The job name depends on the scrape configuration, so a replica is any target that has exported
      # whyserve's metrics. The two label selectors add replicas that have never been scraped.
      - alert: WhyserveDown
        expr: >-
          (up == 0 and (last_over_time(whyserve_workers_wanted[1d])
          or up{job="whyserve"} or up{app_kubernetes_io_name="whyserve"}))
          or on () absent(whyserve_workers_wanted)
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "A whyserve replica cannot be scraped, or there is none."
      - alert: WhyserveWorkersMissing
        expr: whyserve_workers_ready < whyserve_workers_wanted
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "A replica has fewer ready workers than it should."
      - alert: WhyserveWorkersDying
        expr: increase(whyserve_worker_restarts_total[30m]) > 2
        labels: { severity: ticket }
        annotations:
          summary: "Workers keep dying. Look for out-of-memory kills."
      - alert: WhyserveCallsFailing
        expr: >-
          sum(rate(whyserve_calls_total{code=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
          / sum(rate(whyserve_calls_total[5m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Over 1% of calls fail in the server or in TF-Serving."
      - alert: WhyserveOverloaded
        expr: >-
          sum(rate(whyserve_calls_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum(rate(whyserve_calls_total[5m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Over 1% of calls are refused for lack of capacity or disk."
      - alert: WhyserveSlow
        expr: >-
          histogram_quantile(0.99,
          sum by (le, model) (rate(whyserve_call_seconds_bucket{rpc="ExplainText"}[5m]))) > 0.5
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The p99 of ExplainText on {{ $labels.model }} is over half a second."
      - alert: WhyserveModelUnusable
        expr: max by (model) (whyserve_model_problem) == 1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The newest version of {{ $labels.model }} cannot be used. `whyserve models` says why."
      - alert: WhyserveJobsFailing
        expr: sum(increase(whyserve_jobs_total{outcome="failed"}[1h])) > 3
        labels: { severity: ticket }
        annotations:
          summary: "Several audits or pruning jobs failed within an hour."
      # Each drift alert sets the last hour against the day before it. With 1,000 predictions in both, chance
      # alone moves even 100 equally common classes by under 0.2.
      - alert: WhyserveClassesDrifting
        expr: >-
          sum by (model) (abs(
          sum by (model, class) (increase(whyserve_predictions_total[1h]))
          / on (model) group_left () (sum by (model) (increase(whyserve_predictions_total[1h])) > 1000)
          - sum by (model, class) (increase(whyserve_predictions_total[1d] offset 1h))
          / on (model) group_left () (sum by (model) (increase(whyserve_predictions_total[1d] offset 1h)) > 1000)
          )) / 2 > 0.2
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "Over 20% of the predictions of {{ $labels.model }} have moved to other classes."
      - alert: WhyserveConfidenceFalling
        expr: >-
          sum by (model) (increase(whyserve_confidence_sum[1d] offset 1h))
          / (sum by (model) (increase(whyserve_confidence_count[1d] offset 1h)) > 1000)
          - sum by (model) (increase(whyserve_confidence_sum[1h]))
          / (sum by (model) (increase(whyserve_confidence_count[1h])) > 1000) > 0.1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "The mean confidence of {{ $labels.model }} has fallen by over 10 points."
      - alert: WhyserveUnknownWordsRising
        expr: >-
          sum by (model) (increase(whyserve_unknown_words_total[1h]))
          / (sum by (model) (increase(whyserve_words_total[1h])) > 10000)
          - sum by (model) (increase(whyserve_unknown_words_total[1d] offset 1h))
          / (sum by (model) (increase(whyserve_words_total[1d] offset 1h)) > 10000) > 0.1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "The share of words that {{ $labels.model }} does not know has risen by over 10 points."
      - alert: WhyserveTruncationRising
        expr: >-
          sum by (model) (increase(whyserve_truncated_texts_total[1h]))
          / (sum by (model) (increase(whyserve_texts_total[1h])) > 1000)
          - sum by (model) (increase(whyserve_truncated_texts_total[1d] offset 1h))
          / (sum by (model) (increase(whyserve_texts_total[1d] offset 1h)) > 1000) > 0.1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "The share of texts that {{ $labels.model }} reads only in part has risen by over 10 points."
      # Both need WHYSERVE_DRIFT_REFERENCES. With hourly checks, two in a row must agree.
      - alert: WhyserveDataDrifting
        expr: max by (model) (whyserve_drift_check_status{status="drift"}) == 1
        for: 90m
        labels: { severity: ticket }
        annotations:
          summary: "The traffic of {{ $labels.model }} differs from its reference. Run whyserve drift for the causes."
      - alert: WhyserveDriftNotMeasured
        expr: max by (model) (whyserve_drift_check_status{status=~"failed|not_measured"}) == 1
        for: 90m
        labels: { severity: ticket }
        annotations:
          summary: "The drift check of {{ $labels.model }} fails or has too few records. See the server's log."
