"""Proves that every NVIDIA GPU in a fleet is monitored, or names what is broken.

The public interface is the command line and the JSON report. Apart from `__version__`, every
module and name in this package is private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
