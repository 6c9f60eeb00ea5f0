"""The script that a new Python of ours runs: `python entry.py module:function ARGS`.

It is a file because code given with `-c` is named "<string>", and would pass for the user's.
"""

import importlib
import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.normpath(os.path.join(__file__, "../../..")))  # where ddplab is
    module, function = sys.argv.pop(1).split(":")
    getattr(importlib.import_module(module), function)()
