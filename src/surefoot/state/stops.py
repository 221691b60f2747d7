"""Tells a `break` that pauses a job from one that ends a pass over its data."""

count = 0  # how often this process's script has been told to stop


def note(is_requested: bool) -> bool:
    """Takes what the script is about to be told, and returns it."""
    global count
    count += is_requested
    return is_requested
