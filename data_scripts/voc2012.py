"""Download PASCAL VOC 2012 and verify it."""

from fgnb.data.benchmarks import download

if __name__ == "__main__":
    download("voc2012")
