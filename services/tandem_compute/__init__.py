"""The compute code that the encoder and the decoder share: ops, kernels and weight loading."""
