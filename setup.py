"""Stops an install on an unsupported Python with instructions; `requires-python` alone gives none."""

import platform
import sys

if sys.version_info[:2] != (3, 14):
    sys.exit(
        f"whyserve's server requires Python 3.14, as TensorFlow has no build for a later one; "
        f"this is Python {platform.python_version()}.\n"
        "Install it with: python3.14 -m venv .venv && .venv/bin/pip install .\n"
        "Python 3.14 is available from python.org, or with `uv python install 3.14`.\n"
        "The client alone also runs on later versions: pip install ./clients"
    )

from setuptools import setup

setup()
