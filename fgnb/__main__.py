"""`python -m fgnb`, as torchrun starts it."""

from fgnb.cli import main

if __name__ == "__main__":
    main()
