import sys

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].partition("=")[0] in ("--report", "--plot"):
        from ._diagnostics.report import main
    else:
        from ._audit.command import main
    main(sys.argv[1:])
