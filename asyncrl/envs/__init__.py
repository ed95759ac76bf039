"""Building the user's env, describing its spaces and checking what it returns."""
