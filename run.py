#!/usr/bin/env python3
"""The `loaders` command, for a checkout. Try `python run.py --help`."""

import sys

if __name__ == "__main__":
    try:
        from loaders.cli.entry import run

        run()
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; run `make run`, or install the dependencies with `pip install -e .`")
    except KeyboardInterrupt:
        sys.exit(130)
