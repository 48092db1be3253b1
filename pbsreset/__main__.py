import gc
import sys

# Python's default is 700, with which collecting garbage takes a sixth of the time of the imports.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> int:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        from pbsreset.cli.main import main as run_command
    except KeyboardInterrupt:
        sys.exit("pbsreset: error: interrupted before anything was changed")
    return run_command()


if __name__ == "__main__":
    sys.exit(main())
