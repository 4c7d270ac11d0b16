"""The Decoder gRPC service, which prepares each request for the engine."""
