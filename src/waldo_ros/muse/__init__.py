"""MUSE, the detector of the paper: prompts, SAM2 masks, DINOv2 embeddings and the joint score."""
