# For weak CPUs: coarser features, fewer hypotheses and no matcher.
max_patches: 200
pair_references: 125
keypoint_seeds: 30
keypoint_zoom: 0.8
hole_hypotheses: 16
polished: 6
hypotheses: 0
