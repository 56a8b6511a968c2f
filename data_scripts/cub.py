"""Download CUB-200-2011 (1.1 GB, for non-commercial research) and verify it."""

import argparse
import sys
from pathlib import Path

from fgnb.data import cub
from fgnb.data.download import fetch_archive
from fgnb.errors import UserError
from fgnb.settings import paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, help="default: the data folder of settings.ini")
    folder = (parser.parse_args().into or paths().data).resolve()
    records = cub.read_cub(fetch_archive(cub.URL, cub.CHECKSUM, folder / cub.FOLDER))
    if records.benchmark is None or not all(file.is_file() for file in records.files):
        raise UserError(f"{records.root} is not the whole set. Move it away and try again.")
    print(f"{len(records):,} photos of {len(records.classes)} species are in {records.root}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
