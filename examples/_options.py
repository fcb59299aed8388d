"""The options that all examples share."""

import argparse
from pathlib import Path


def parse(script: str, description: str, **positional: str) -> tuple[argparse.Namespace, Path]:
    """The options, and the path of the example's picture. `positional` gives the help of optional file arguments."""
    name, parser = Path(script).stem, argparse.ArgumentParser(description=description)
    for argument, text in positional.items():
        parser.add_argument(argument, nargs="?", type=Path, help=text)
    parser.add_argument("--quick", action="store_true", help="a tiny run, to see that it works")
    parser.add_argument("--output", type=Path, default=Path(f"{name}-output"), help="a folder for the results")
    parser.add_argument("--force", action="store_true", help="overwrite earlier results")
    options = parser.parse_args()
    picture = options.output / f"{name}.png"
    if picture.exists() and not options.force:
        parser.error(f"{picture} exists. Choose another --output, or overwrite it with --force.")
    options.output.mkdir(parents=True, exist_ok=True)
    return options, picture
