# Build this from the Dockerfile, and push it to a registry of yours.
image:
  repository: tandem
  tag: ""  # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []  # The names of image pull Secrets.

# A hub name, or a folder such as /models/my-model.
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
# A branch, tag or commit on the hub. With a commit, pods that start later get the same files.
revision: ""
# A LoRA adapter to merge: a hub name, or a folder such as /models/my-adapter.
adapter: ""
# The text of a chat template (helm's --set-file reads one), or a file under /models.
chatTemplate: ""
# The dtype of both encoders and decoders. GPUs older than Ampere need float16. It cannot be auto,
# because different GPUs could choose differently.
dtype: bfloat16
# int8 quantizes the weights as they load. It is only for CPUs.
quantization: ""
# A PersistentVolumeClaim that all tiers mount at /models. Without one, each pod downloads the model.
modelClaim: ""
modelClaimReadOnly: false  # For a ReadOnlyMany claim that already has the model.

# The names of Secrets that you have created. Setting one turns its feature on. Each comment gives
# the keys that the Secret must have.
secrets:
  hubToken: ""     # token
  apiKeys: ""      # api-key: the keys that gateways accept, separated by commas
  batchApiKey: ""  # api-key: the one that the Job sends
  gatewayTls: ""   # tls.crt and tls.key; ca.crt too, for the Job or the ServiceMonitor
  tierTls: ""      # tls.crt, tls.key and ca.crt, for the name "tandem"

startupSeconds: 3600  # The time that a tier has to download and load the model.
drainSeconds: 25      # The time that open requests have to finish when a pod stops.

# These apply to every pod. A value in env is text, or a valueFrom such as {secretKeyRef: ...}.
# $(NAME) is not expanded, here or in flags.
env: {}
serviceAccountName: ""
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch

# gateway, encoder, decoder and batch each also take env, and these in Kubernetes' own form:
# nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName,
# runtimeClassName, podLabels, podAnnotations, volumes and volumeMounts. Tiers take strategy too.
# `resources` has no limits here, as those depend on the model. A CPU limit sets --threads.
# Without one, the CPU request does.

gateway:
  replicas: 1
  flags: {}  # Any flag of `tandem gateway`, such as {api-server-count: 4}.
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  scratchGb: 20  # The size limit of /tmp, which holds uploads. A pod over it is replaced.
  maxUnavailable: 1  # How many pods a node drain may evict at once.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    target: 128  # Open requests in each pod.
    scaleDownSeconds: 600
  service:
    type: ClusterIP
    sessionAffinity: ClientIP  # A file_id is known only to the gateway that took the file.
    annotations: {}

encoder:
  replicas: 1
  gpus: 0  # GPUs in each pod. With 0, the tier runs on the CPU.
  gpuResource: nvidia.com/gpu
  flags: {}
  resources:
    requests: {cpu: 2, memory: 3Gi}
  scratchGb: 40
  maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    target: 64  # Tiles and frames queued in each pod.
    scaleDownSeconds: 600

decoder:
  replicas: 1
  gpus: 0  # GPUs in each pod. This is also the tensor-parallel size.
  gpuResource: nvidia.com/gpu
  flags: {}
  resources:
    requests: {cpu: 2, memory: 4Gi}
  scratchGb: 20
  maxUnavailable: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    target: 8192  # Prompt tokens queued in each pod.
    scaleDownSeconds: 600

# An Indexed Job of `tandem batch`, which calls the gateways.
batch:
  enabled: false
  dataClaim: ""  # A PersistentVolumeClaim, mounted at /data.
  input: ""      # Such as /data/videos.jsonl or s3://clips/videos.parquet.
  output: ""     # For /data/F.jsonl, shard 3 of 8 writes /data/F.3-of-8.jsonl.
  shards: 1
  retries: 20  # For each shard. Retries while the model is still loading count too.
  flags: {}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  scratchGb: 20

# For the HTTP API and the chat page.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  # Who may call the gateways, as the `from` of an ingress rule. If empty, anyone may.
  clients: []
  # Who may read the tiers' metrics. The gateways' clients can always read the gateways' metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Where the tiers may connect, beyond DNS and each other.
  egress:
    # The hub, and the hosts in --allowed-media-domains.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 443}]
    # An OTLP collector in the cluster.
    - to: [{namespaceSelector: {}}]
      ports: [{port: 4317}, {port: 4318}]
  # Where the batch Job may connect, beyond DNS and the gateways. URLs such as s3:// need a rule.
  batchEgress: []

monitoring:
  serviceMonitor: false
  prometheusRule: false
  dashboard: false  # A ConfigMap for Grafana's sidecar.
  labels: {}  # The labels by which your Prometheus selects these objects.
