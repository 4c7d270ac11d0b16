"""The servers under load, over HTTP or gRPC."""
