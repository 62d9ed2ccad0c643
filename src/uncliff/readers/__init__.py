"""Readers of files that users bring. No framework."""
