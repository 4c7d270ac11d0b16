# Prometheus rules for Tandem. They sum by namespace, so use one namespace per installation.
groups:
  - name: tandem
    rules:
      # A stalled tier's own watchdog stops it. These rules catch stalls that it cannot see.
      - alert: TandemWorkQueuedNoProgress
        expr: |
          sum by (namespace) (tandem_gateway_open_calls{tier="decoder"}) > 0
          unless sum by (namespace) (rate(tandem_decoder_progress_total[2m])) > 0
          unless sum by (namespace) (rate(tandem_encoder_progress_total[2m])) > 0
        for: 1m
        labels: {severity: critical, tier: gateway}
        annotations:
          summary: Work queued, no progress
          description: >-
            Requests wait, and no encoder or decoder has run a layer for 3 minutes. Send SIGUSR1 to
            each tier to print its queues and stacks.
      - alert: TandemWorkQueuedNoProgress
        expr: tandem_encoder_queued_tiles > 0 and rate(tandem_encoder_progress_total[2m]) == 0
        for: 1m
        labels: {severity: critical, tier: encoder}
        annotations:
          summary: Work queued, no progress
          description: >-
            The encoder at {{ $labels.instance }} has tiles queued, and has run no layer for 3
            minutes. Send it SIGUSR1, keep its log, and restart it.
      - alert: TandemWorkQueuedNoProgress
        expr: |
          sum without (state) (tandem_decoder_scheduled_requests) > 0
          and rate(tandem_decoder_progress_total[2m]) == 0
        for: 1m
        labels: {severity: critical, tier: decoder}
        annotations:
          summary: Work queued, no progress
          description: >-
            The decoder at {{ $labels.instance }} has requests, and has run no layer for 3 minutes.
            Send it SIGUSR1, keep its log, and restart it.

      - alert: TandemNoReplica
        expr: tandem_gateway_replicas == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A gateway has no {{ $labels.tier }}
          description: GET /ready at {{ $labels.instance }} gives each replica's state.

      - alert: TandemContractViolated
        expr: |
          sum by (namespace) (
            increase(tandem_gateway_requests_total{outcome=~"contract_violation|model_mismatch"}[10m])
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: The tiers disagree about embeddings or about the model
          description: Check that all tiers have the same version, model, --dtype and --quantization.

      - alert: TandemRequestsFailing
        expr: |
          sum by (namespace) (
            rate(tandem_gateway_requests_total{outcome=~"internal|unavailable|embedding_gone|crashed_replica"}[5m])
          ) > 0.02 * sum by (namespace) (rate(tandem_gateway_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests fail through no fault of the caller
          description: The gateways' log lines have each one's outcome and trace id.

      - alert: TandemRefusingRequests
        expr: |
          sum by (namespace) (rate(tandem_gateway_requests_total{outcome="overloaded"}[5m]))
          > 0.05 * sum by (namespace) (rate(tandem_gateway_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests are refused for overload
          description: Add replicas to the tier whose backlog is long.

      - alert: TandemFailingOver
        # One lost replica fails over many requests at once, so alert only if failovers continue.
        expr: sum by (namespace, tier) (rate(tandem_gateway_failovers_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep losing their {{ $labels.tier }}
          description: Look for restarts, and for replicas that are killed for their memory.

      - alert: TandemKVCacheTooSmall
        expr: |
          rate(tandem_decoder_preemptions_total[5m])
          > 0.001 * rate(tandem_decoder_generated_tokens_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A decoder preempts more than once in 1,000 tokens
          description: Raise --kv-cache-gb, lower --max-num-seqs, or add decoders.
