"""Download Oxford-IIIT Pets and verify it."""

from fgnb.cli import main

if __name__ == "__main__":
    main("download", "pets")
