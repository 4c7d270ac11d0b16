"""The gateway tier: HTTP and gRPC in front, prompts and text behind. Internal."""
