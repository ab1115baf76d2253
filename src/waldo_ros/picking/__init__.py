"""What a pick program asks of a frame: which grasps can be executed, and whether anything is left."""
