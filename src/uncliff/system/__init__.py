"""Probes of this machine."""
