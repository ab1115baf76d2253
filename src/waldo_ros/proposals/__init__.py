"""The sources of pose hypotheses. Each returns one row for each active object, in descending order of priority."""
