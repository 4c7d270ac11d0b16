"""The decoder tier: the KV cache, scheduling and generation. Internal."""
