"""Download PASCAL VOC 2012 and verify it."""

from fgnb.cli import main

if __name__ == "__main__":
    main("download", "voc2012")
