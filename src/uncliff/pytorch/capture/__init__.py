"""Runs inside the measured script, and records its steps and heavy operators."""
