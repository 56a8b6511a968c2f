"""Download PASCAL VOC 2007 and verify it."""

from fgnb.cli import main

if __name__ == "__main__":
    main("download", "voc2007")
