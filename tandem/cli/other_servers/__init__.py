"""Lets `tandem serve` take a command line of vLLM or LMDeploy."""
