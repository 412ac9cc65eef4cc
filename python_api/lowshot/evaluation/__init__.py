"""Compares methods on the same draws, with intervals."""
