"""Proves and times the whole server on a GPU host. scripts/gpu-check packs it; docs/gpu.md explains it."""
