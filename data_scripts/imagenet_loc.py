"""Unpack ImageNet-LOC from the archive that --archive names, and verify it."""

from fgnb.cli import main

if __name__ == "__main__":
    main("download", "imagenet-loc")
