"""From a mesh file to a cached object model."""
