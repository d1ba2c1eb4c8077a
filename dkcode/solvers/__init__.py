"""The loop, the step, and the fits built from them."""
