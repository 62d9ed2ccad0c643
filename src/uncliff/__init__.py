"""Find the slow layer in a deep-learning script, fix it, and prove the gain."""

__version__ = "0.1.0"
