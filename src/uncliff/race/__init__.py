"""Timing, statistics and choosing. No framework."""
