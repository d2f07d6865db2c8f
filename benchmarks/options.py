"""The meaning of `--only`."""

import argparse


def is_chosen(name: str, options: argparse.Namespace) -> bool:
    """Without `--only`, every comparison is chosen."""
    return not options.only or name in options.only
