"""The kernelgauge command line, for use from a checkout: `python run.py --help`."""

if __name__ == "__main__":
    try:
        from harness.cli import main
    except ModuleNotFoundError as missing:
        import sys

        print(
            f"error: the package {missing.name} is not installed.\n"
            "fix: `make run` sets everything up; or `pip install .` into this Python.",
            file=sys.stderr,
        )
        sys.exit(3)
    main()
