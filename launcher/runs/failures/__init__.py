"""Working out why an attempt failed, what to do next, and what to tell the user."""
