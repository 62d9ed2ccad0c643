"""Builds the native kernels, and installs the hook that reads UNCLIFF_PLAN."""

from setuptools import setup

setup(
    # A wheel's data folder sits beside its purelib folder. This route to site-packages, unlike a
    # build step, also serves editable installs.
    data_files=[("../purelib", ["uncliff.pth"])],
)
