"""Many runs from one command: a grid, or a search. They are supervised side by side in one event loop."""
