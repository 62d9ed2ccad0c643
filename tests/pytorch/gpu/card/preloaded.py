"""Prepares the process of which every command on the card is a fork."""

from tests.pytorch.gpu.card.commands import preload

preload()
