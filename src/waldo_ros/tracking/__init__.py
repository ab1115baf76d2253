"""Frame-to-frame tracking of instances, while the estimator searches in the background."""

SEARCH_FRAMES = 15  # defined here, so that the command's help need not import the tracker
