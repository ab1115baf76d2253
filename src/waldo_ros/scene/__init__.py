"""What is computed once for each frame, and shared by all objects."""
