"""The user's own source files: finding them, and keeping one version of them for a whole run."""
