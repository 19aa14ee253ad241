#!/usr/bin/env python
"""`hdc-venice test`, where detectron2's users look for it."""

import sys

from hdc_venice.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
