"""The supervisor: it coordinates the children, and runs neither torch nor env code."""
