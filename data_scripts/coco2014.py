"""Download COCO 2014 and verify it."""

from fgnb.data.benchmarks import download

if __name__ == "__main__":
    download("coco2014")
