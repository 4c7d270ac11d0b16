"""gRPC for all tiers and the client: servers, channels, errors, TLS and pools of replicas."""
