# A large model: towers on small GPUs, and decoders that each span four large ones.
# You must create the node labels, the Secrets, the claim and the host name.
model: Qwen/Qwen2.5-VL-72B-Instruct
modelClaim: tandem-models  # ReadWriteMany
drainSeconds: 120

secrets:
  hubToken: hub-token
  apiKeys: tandem-api-keys
  tierTls: tandem-tier-tls

env:
  OTEL_EXPORTER_OTLP_ENDPOINT: http://otel-collector.monitoring.svc:4318

gateway:
  flags:
    api-server-count: 4
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 6, target: 512}
  resources:
    requests: {cpu: 4, memory: 4Gi}
    limits: {memory: 8Gi}

encoder:
  gpus: 1
  nodeSelector: {pool: small-gpus}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  flags:
    media-workers: 6  # The pod has no CPU limit, so the default would count the node's cores.
    embedding-cache-gb: 4
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 12}
  resources:
    requests: {cpu: 7, memory: 24Gi}
    limits: {memory: 24Gi}

decoder:
  gpus: 4
  nodeSelector: {pool: large-gpus}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  flags:
    max-model-len: 32768
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 4, target: 32768}
  # So that an upgrade needs no spare GPUs.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  resources:
    requests: {cpu: 16, memory: 128Gi}
    limits: {memory: 128Gi}

ingress:
  enabled: true
  host: tandem.example.com
  tlsSecret: tandem-example-com

monitoring:
  serviceMonitor: true
  prometheusRule: true
  dashboard: true
