# promtool test rules alerts_test.yaml. In each case all is well for 20 minutes, and then it is not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="whyserve"}', values: 1x20 0x40 }
      - { series: 'whyserve_workers_wanted{job="whyserve"}', values: 1x20 stale }
    alert_rule_test:
      - { eval_time: 19m, alertname: WhyserveDown }
      - eval_time: 45m
        alertname: WhyserveDown
        exp_alerts:
          - exp_labels: { severity: page, job: whyserve }
            exp_annotations:
              summary: "A whyserve replica cannot be scraped, or there is none."
  - interval: 1m
    input_series:
      - { series: 'whyserve_workers_ready', values: 2x20 1x40 }
      - { series: 'whyserve_workers_wanted', values: 2x60 }
    alert_rule_test:
      - { eval_time: 19m, alertname: WhyserveWorkersMissing }
      - eval_time: 45m
        alertname: WhyserveWorkersMissing
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: "A replica has fewer ready workers than it should."
  - interval: 1m
    input_series:
      - { series: 'whyserve_worker_restarts_total', values: 0x20 0+1x40 }
    alert_rule_test:
      - { eval_time: 19m, alertname: WhyserveWorkersDying }
      - eval_time: 45m
        alertname: WhyserveWorkersDying
        exp_alerts:
          - exp_labels: { severity: ticket }
            exp_annotations:
              summary: "Workers keep dying. Look for out-of-memory kills."
  - interval: 1m
    input_series:
      - { series: 'whyserve_calls_total{code="OK"}', values: 0+100x60 }
      - { series: 'whyserve_calls_total{code="UNAVAILABLE"}', values: 0x20 0+5x40 }
    alert_rule_test:
      - { eval_time: 19m, alertname: WhyserveCallsFailing }
      - eval_time: 45m
        alertname: WhyserveCallsFailing
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: "Over 1% of calls fail in the server or in TF-Serving."
  - interval: 1m
    input_series:
      - { series: 'whyserve_calls_total{code="OK"}', values: 0+100x60 }
      - { series: 'whyserve_calls_total{code="RESOURCE_EXHAUSTED"}', values: 0x20 0+5x40 }
    alert_rule_test:
      - { eval_time: 19m, alertname: WhyserveOverloaded }
      - eval_time: 45m
        alertname: WhyserveOverloaded
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: "Over 1% of calls are refused for lack of capacity or disk."
  - interval: 1m
    input_series:
      - { series: 'whyserve_call_seconds_bucket{rpc="ExplainText",model="m",le="0.25"}', values: 0+100x20 2000x40 }
      - { series: 'whyserve_call_seconds_bucket{rpc="ExplainText",model="m",le="1.0"}', values: 0+100x60 }
      - { series: 'whyserve_call_seconds_bucket{rpc="ExplainText",model="m",le="+Inf"}', values: 0+100x60 }
    alert_rule_test:
      - { eval_time: 19m, alertname: WhyserveSlow }
      - eval_time: 45m
        alertname: WhyserveSlow
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations:
              summary: "The p99 of ExplainText on m is over half a second."
  - interval: 1m
    input_series:
      - { series: 'whyserve_model_problem{model="m"}', values: 0x20 1x40 }
    alert_rule_test:
      - { eval_time: 19m, alertname: WhyserveModelUnusable }
      - eval_time: 45m
        alertname: WhyserveModelUnusable
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations:
              summary: "The newest version of m cannot be used. `whyserve models` says why."
  - interval: 1m
    input_series:
      - { series: 'whyserve_jobs_total{outcome="failed"}', values: 0x20 0+1x40 }
    alert_rule_test:
      - { eval_time: 19m, alertname: WhyserveJobsFailing }
      - eval_time: 45m
        alertname: WhyserveJobsFailing
        exp_alerts:
          - exp_labels: { severity: ticket }
            exp_annotations:
              summary: "Several audits or pruning jobs failed within an hour."
  # Drift: all is well for 4 hours. `rare` changes as `m` does, but has too few calls to tell.
  - interval: 10m
    input_series:
      - { series: 'whyserve_predictions_total{model="m",class="a"}', values: 0+900x23 21600+500x12 }
      - { series: 'whyserve_predictions_total{model="m",class="b"}', values: 0+100x23 2400+500x12 }
      - { series: 'whyserve_predictions_total{model="rare",class="a"}', values: 0+9x23 216+5x12 }
      - { series: 'whyserve_predictions_total{model="rare",class="b"}', values: 0+1x23 24+5x12 }
      - { series: 'whyserve_predictions_total{model="busier",class="a"}', values: 0+900x23 21600+9000x12 }
      - { series: 'whyserve_predictions_total{model="busier",class="b"}', values: 0+100x23 2400+1000x12 }
    alert_rule_test:
      - { eval_time: 4h, alertname: WhyserveClassesDrifting }
      - eval_time: 5h20m
        alertname: WhyserveClassesDrifting
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations:
              summary: "Over 20% of the predictions of m have moved to other classes."
  - interval: 10m
    input_series:
      - { series: 'whyserve_confidence_count{model="m"}', values: 0+1000x36 }
      - { series: 'whyserve_confidence_sum{model="m"}', values: 0+900x23 21600+700x12 }
      - { series: 'whyserve_confidence_count{model="rare"}', values: 0+10x36 }
      - { series: 'whyserve_confidence_sum{model="rare"}', values: 0+9x23 216+7x12 }
    alert_rule_test:
      - { eval_time: 4h, alertname: WhyserveConfidenceFalling }
      - eval_time: 5h20m
        alertname: WhyserveConfidenceFalling
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations:
              summary: "The mean confidence of m has fallen by over 10 points."
  - interval: 10m
    input_series:
      - { series: 'whyserve_words_total{model="m"}', values: 0+10000x36 }
      - { series: 'whyserve_unknown_words_total{model="m"}', values: 0+500x23 12000+3000x12 }
      - { series: 'whyserve_words_total{model="rare"}', values: 0+100x36 }
      - { series: 'whyserve_unknown_words_total{model="rare"}', values: 0+5x23 120+30x12 }
    alert_rule_test:
      - { eval_time: 4h, alertname: WhyserveUnknownWordsRising }
      - eval_time: 5h20m
        alertname: WhyserveUnknownWordsRising
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations:
              summary: "The share of words that m does not know has risen by over 10 points."
  - interval: 10m
    input_series:
      - { series: 'whyserve_texts_total{model="m"}', values: 0+1000x36 }
      - { series: 'whyserve_truncated_texts_total{model="m"}', values: 0+100x23 2400+400x12 }
      - { series: 'whyserve_texts_total{model="rare"}', values: 0+10x36 }
      - { series: 'whyserve_truncated_texts_total{model="rare"}', values: 0+1x23 24+4x12 }
    alert_rule_test:
      - { eval_time: 4h, alertname: WhyserveTruncationRising }
      - eval_time: 5h20m
        alertname: WhyserveTruncationRising
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations:
              summary: "The share of texts that m reads only in part has risen by over 10 points."
  - interval: 5m
    input_series:
      - { series: 'whyserve_drift_check_status{model="m",status="drift"}', values: 0x11 1x36 }
      - { series: 'whyserve_drift_check_status{model="once",status="drift"}', values: 0x11 1x11 0x24 }
      - { series: 'whyserve_drift_check_status{model="stable",status="no_drift"}', values: 1x48 }
    alert_rule_test:
      - { eval_time: 2h, alertname: WhyserveDataDrifting }
      - eval_time: 3h
        alertname: WhyserveDataDrifting
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations:
              summary: "The traffic of m differs from its reference. Run whyserve drift for the causes."
  - interval: 5m
    input_series:
      - { series: 'whyserve_drift_check_status{model="m",status="failed"}', values: 0x11 1x11 0x24 }
      - { series: 'whyserve_drift_check_status{model="m",status="not_measured"}', values: 0x23 1x24 }
      - { series: 'whyserve_drift_check_status{model="stable",status="no_drift"}', values: 1x48 }
    alert_rule_test:
      - { eval_time: 2h, alertname: WhyserveDriftNotMeasured }
      - eval_time: 3h
        alertname: WhyserveDriftNotMeasured
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations:
              summary: "The drift check of m fails or has too few records. See the server's log."
