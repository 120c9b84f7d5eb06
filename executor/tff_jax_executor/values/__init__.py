"""Python values going into and out of a computation."""
