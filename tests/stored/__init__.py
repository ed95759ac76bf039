"""Small runs that releases wrote, in one archive for each format. `write.py` makes them."""
