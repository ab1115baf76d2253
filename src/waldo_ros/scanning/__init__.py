"""A mesh from RGB-D frames, for an object that has no CAD model."""
