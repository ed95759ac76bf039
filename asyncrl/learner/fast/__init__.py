"""The fast forms of a gradient step: recorded, and compiled."""
