"""Calls encoders and decoders: routing, retries and failover."""
