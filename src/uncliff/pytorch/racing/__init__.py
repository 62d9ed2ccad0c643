"""Runs inside the disposable worker, on the real device."""
