#!/usr/bin/env python
"""Install a model trained with starter.yaml as the package's pretrained model `starter`.

python tools/pack_starter.py MODEL.pth
"""

import sys

from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.checkpoint.model_zoo import STARTER_FILE

if __name__ == "__main__":
    ModelFile.read(sys.argv[1]).pack_without_encoders().write(STARTER_FILE)
    print(STARTER_FILE)
