import sys

from hdc_venice.cli import main

if __name__ == "__main__":
    sys.exit(main())
