# For `promtool test rules`. Each case lists every alert that fires, so it also shows which do not.
rule_files: [../../../helm/tandem/files/alerts.yaml]
evaluation_interval: 30s
tests:
  - name: a stuck decoder, beside one that works and one that is idle
    interval: 30s
    input_series:
      - {series: 'tandem_gateway_open_calls{tier="decoder"}', values: 5x20}
      - {series: 'tandem_decoder_scheduled_requests{instance="stuck",state="waiting"}', values: 2x20}
      - {series: 'tandem_decoder_progress_total{instance="stuck"}', values: 0+9x4 36x15}
      - {series: 'tandem_decoder_scheduled_requests{instance="busy",state="running"}', values: 3x20}
      - {series: 'tandem_decoder_progress_total{instance="busy"}', values: 0+9x20}
      - {series: 'tandem_decoder_scheduled_requests{instance="idle",state="running"}', values: 0x20}
      - {series: 'tandem_decoder_progress_total{instance="idle"}', values: 7x20}
    promql_expr_test:
      - {expr: &firing 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})', eval_time: 4m}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="TandemWorkQueuedNoProgress",tier="decoder",instance="stuck"}', value: 1}

  - name: a long video in the tower is progress, though no token comes
    interval: 30s
    input_series:
      - {series: 'tandem_gateway_open_calls{tier="decoder"}', values: 1x20}
      - {series: tandem_encoder_queued_tiles, values: 200-9x20}
      - {series: tandem_encoder_progress_total, values: 0+9x20}
      - {series: 'tandem_decoder_scheduled_requests{state="waiting"}', values: 0x20}
      - {series: tandem_decoder_progress_total, values: 7x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}

  - name: a stuck encoder holds everything up, whatever another installation does
    interval: 30s
    input_series:
      - {series: 'tandem_gateway_open_calls{namespace="a",tier="decoder"}', values: 1x20}
      - {series: 'tandem_encoder_queued_tiles{namespace="a"}', values: 8x20}
      - {series: 'tandem_encoder_progress_total{namespace="a"}', values: 7x20}
      - {series: 'tandem_decoder_progress_total{namespace="a"}', values: 7x20}
      - {series: 'tandem_decoder_progress_total{namespace="b"}', values: 0+9x20}
      - {series: 'tandem_gateway_open_calls{namespace="idle",tier="decoder"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="TandemWorkQueuedNoProgress",namespace="a",tier="gateway"}', value: 1}
          - {labels: '{alertname="TandemWorkQueuedNoProgress",namespace="a",tier="encoder"}', value: 1}

  - name: a tier stays away, and the other only restarts
    interval: 1m
    input_series:
      - {series: 'tandem_gateway_replicas{tier="encoder"}', values: 1 0x9}
      - {series: 'tandem_gateway_replicas{tier="decoder"}', values: 1x5 0 0 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="TandemNoReplica",tier="encoder"}', value: 1}]

  - name: one violation among many answers, and it passes
    interval: 1m
    input_series:
      - {series: 'tandem_gateway_requests_total{outcome="ok"}', values: 0+100x20}
      - {series: 'tandem_gateway_requests_total{outcome="contract_violation"}', values: 0 0 1x18}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="TandemContractViolated"}', value: 1}]
      - {expr: *firing, eval_time: 15m}

  - name: failures and refusals count, and callers' mistakes do not
    interval: 1m
    input_series:
      - {series: 'tandem_gateway_requests_total{namespace="a",outcome="ok"}', values: 0+90x20}
      - {series: 'tandem_gateway_requests_total{namespace="a",outcome="internal"}', values: 0+3x20}
      - {series: 'tandem_gateway_requests_total{namespace="a",outcome="overloaded"}', values: 0+7x20}
      - {series: 'tandem_gateway_requests_total{namespace="b",outcome="invalid_media"}', values: 0+95x20}
      - {series: 'tandem_gateway_requests_total{namespace="b",outcome="internal"}', values: 0+1x20}
      - {series: 'tandem_gateway_requests_total{namespace="b",outcome="overloaded"}', values: 0+4x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TandemRequestsFailing",namespace="a"}', value: 1}
          - {labels: '{alertname="TandemRefusingRequests",namespace="a"}', value: 1}

  - name: decoders keep dying, and an encoder died once
    interval: 1m
    input_series:
      - {series: 'tandem_gateway_failovers_total{tier="decoder"}', values: 0+1x20}
      - {series: 'tandem_gateway_failovers_total{tier="encoder"}', values: 0x15 60x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples: [{labels: '{alertname="TandemFailingOver",tier="decoder"}', value: 1}]

  - name: one decoder preempts often, and another seldom
    interval: 1m
    input_series:
      - {series: 'tandem_decoder_preemptions_total{instance="small"}', values: 0+9x20}
      - {series: 'tandem_decoder_generated_tokens_total{instance="small"}', values: 0+3000x20}
      - {series: 'tandem_decoder_preemptions_total{instance="large"}', values: 0+1x20}
      - {series: 'tandem_decoder_generated_tokens_total{instance="large"}', values: 0+3000x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="TandemKVCacheTooSmall",instance="small"}', value: 1}]
