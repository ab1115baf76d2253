# WALDO as published: MUSE and the matcher at their full sizes, with no other hypotheses and no refinement.
prompts: grounding
box_model: IDEA-Research/grounding-dino-base
mask_model: facebook/sam2.1-hiera-large
embedding_model: facebook/dinov2-large
max_patches: 1600
rounds: 1
pair_references: 0
keypoint_seeds: 0
polished: 0
regions: 24
doubts: 0
objects_per_region: 2
crop_size: 224
triplets: 6000
hypotheses: 8
dense_points: 2048
iterations: 8
