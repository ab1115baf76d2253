# What `default` uses on a GPU: more reference points, finer features and more regions.
max_patches: 1600
pair_references: 1200
keypoint_seeds: 120
polished: 24
regions: 10
doubts: 6
