"""From hypotheses to instances: the cascade, the scorers, selection, confidence and covariance."""
