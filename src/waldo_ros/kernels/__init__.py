"""NVIDIA Warp kernels behind typed wrappers: one source for CPU and CUDA. Torch owns every buffer."""
