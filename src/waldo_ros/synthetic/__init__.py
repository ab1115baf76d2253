"""Synthetic shapes, layouts, sensors, scenes and data sets."""
