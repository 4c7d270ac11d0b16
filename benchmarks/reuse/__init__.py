"""The quality and the speed of `reuse_still`, on real recordings from fixed cameras."""
