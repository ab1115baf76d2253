"""Training of the matcher and the scorers on synthetic scenes."""
