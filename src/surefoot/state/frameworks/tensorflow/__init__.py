"""TensorFlow's objects in a state. `adapters` is the way in."""
