"""Child processes: starting them, what they report, and when they stop."""
