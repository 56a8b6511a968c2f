"""Download CUB-200-2011 and verify it."""

from fgnb.data.benchmarks import download

if __name__ == "__main__":
    download("cub")
