"""`asyncrl reproduce`: building an env again, and repeating from its journal what led to a fault."""
