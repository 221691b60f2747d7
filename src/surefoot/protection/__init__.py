"""Protection for scripts that keep their own savers."""
