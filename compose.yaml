# `docker compose up --build`, then chat at http://127.0.0.1:8000, and find each request's trace
# at http://127.0.0.1:16686. TANDEM_MODEL and HF_TOKEN are taken from your environment.
name: tandem

x-tier: &tier
  build: .
  environment:
    TANDEM_MODEL:
    HF_TOKEN:
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  read_only: true
  volumes: [models:/models, /tmp]
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 35s  # Over --drain-timeout.

services:
  gateway:
    <<: *tier
    command: [gateway, --host=0.0.0.0, --encoder=encoder:50052, --decoder=decoder:50053]
    ports: [127.0.0.1:8000:8000, 127.0.0.1:50051:50051]
    # So that it stops first, and its open requests can end.
    depends_on: [encoder, decoder]
  encoder:
    <<: *tier
    command: [encoder, --host=0.0.0.0]
  decoder:
    <<: *tier
    command: [decoder, --host=0.0.0.0, --encoder=encoder:50052]
  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports: [127.0.0.1:16686:16686]

volumes:
  models:
