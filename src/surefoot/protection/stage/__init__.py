"""What one call writes: it is staged, published, and recovered after a kill."""
