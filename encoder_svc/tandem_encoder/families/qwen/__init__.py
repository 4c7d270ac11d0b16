"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: whole pictures and frame pairs, with 3-D positions."""
