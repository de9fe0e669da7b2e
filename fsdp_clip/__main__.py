import sys

from ._audit.command import main

if __name__ == "__main__":
    main(sys.argv[1:])
