"""Kernels for networks of bistable elements."""
