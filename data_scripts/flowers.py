"""Download Oxford Flowers-102 and verify it."""

from fgnb.cli import main

if __name__ == "__main__":
    main("download", "flowers")
