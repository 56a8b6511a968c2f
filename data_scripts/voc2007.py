"""Download PASCAL VOC 2007 and verify it."""

from fgnb.data.benchmarks import download

if __name__ == "__main__":
    download("voc2007")
