"""Linux and macOS. What only Linux has is used where it is found, and portable POSIX calls stand in for it."""
