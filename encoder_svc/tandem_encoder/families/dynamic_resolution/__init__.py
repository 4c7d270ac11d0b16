"""What Qwen and GLM share: pictures of any size, cut into patches two frames deep."""
