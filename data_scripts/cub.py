"""Download CUB-200-2011 and verify it."""

from fgnb.cli import main

if __name__ == "__main__":
    main("download", "cub")
