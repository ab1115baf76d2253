"""Cameras, frames, meshes, rigid transforms and symmetries."""
