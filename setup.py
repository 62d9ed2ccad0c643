"""Builds the native kernels, and installs the hook that reads UNCLIFF_PLAN."""

from setuptools import Distribution, setup


class DistributionWithData(Distribution):
    def has_data(self) -> bool:
        """An editable install asks for this name before it copies data files."""
        return True


setup(
    distclass=DistributionWithData,
    # A wheel's data folder sits beside its purelib folder, which becomes site-packages.
    data_files=[("../purelib", ["uncliff.pth"])],
)
