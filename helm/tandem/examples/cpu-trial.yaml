# SmolVLM2-256M on CPUs: it asks for 4.25 cores and 6.5 GiB.
gateway:
  flags:
    max-inflight-mb: 256
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}

encoder:
  flags:
    max-queued-tiles: 128
  resources:
    requests: {cpu: 2, memory: 3Gi}
    limits: {cpu: 2, memory: 3Gi}

decoder:
  flags:
    kv-cache-gb: 0.5
  resources:
    requests: {cpu: 2, memory: 3Gi}
    limits: {cpu: 2, memory: 3Gi}
