"""Code that Qwen and GLM share. They take a picture of any size whole, and frames in pairs.

A cell is the square of patches, usually 2x2, that the tower merges into one token. Its side in
pixels is the `factor` of transformers' smart_resize.
"""
