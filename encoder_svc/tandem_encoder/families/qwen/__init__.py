"""Qwen2-VL to Qwen3.5: whole pictures and frame pairs, with 3-D positions."""
