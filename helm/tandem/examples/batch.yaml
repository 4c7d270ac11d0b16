# Captions a manifest in two shards, with keys and with TLS on every connection.
# Pass it to helm after cpu-trial.yaml or gpu-pools.yaml.
secrets:
  apiKeys: tandem-api-keys
  batchApiKey: tandem-batch-key
  gatewayTls: tandem-gateway-tls
  tierTls: tandem-tier-tls

batch:
  enabled: true
  dataClaim: videos  # ReadWriteMany
  input: /data/videos.jsonl
  output: /data/captions.jsonl
  shards: 2
  flags:
    prompt: Describe this video.
    num-frames: 8
