"""GLM-4.1V and GLM-4.5V: whole pictures and frame pairs, with 3-D positions."""
