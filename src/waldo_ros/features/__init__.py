"""What surfaces look like: DINOv2 features, color and keypoints."""
