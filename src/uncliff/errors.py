"""What uncliff raises and warns."""


class UncliffError(Exception):
    """uncliff could not do the job. The message names the thing, the cause and the way out."""


class UncliffWarning(UserWarning):
    """Part of a plan was not applied. The program goes on, with stock kernels for that part."""
