"""Fixes above the operator: a module's whole call, or an optimizer's update."""
