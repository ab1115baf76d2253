"""WALDO's coarse and dense point matching."""
