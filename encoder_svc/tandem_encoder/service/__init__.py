"""The Encoder gRPC service."""
