"""Download COCO 2014 and verify it."""

from fgnb.cli import main

if __name__ == "__main__":
    main("download", "coco2014")
