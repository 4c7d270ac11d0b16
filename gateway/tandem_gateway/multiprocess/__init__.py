"""What a gateway's processes share with --api-server-count: files, limits and metrics."""
