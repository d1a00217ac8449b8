"""The Django apps, and the few things that all of them share."""

__version__ = "0.1.0"
