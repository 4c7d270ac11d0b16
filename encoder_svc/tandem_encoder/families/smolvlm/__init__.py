"""SmolVLM2: square tiles and frames through a SigLIP tower, 1-D positions, one plane."""
