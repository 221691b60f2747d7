"""TFRecord reading and writing."""
