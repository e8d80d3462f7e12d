"""What must happen in a process before Paddle is imported. Ranks and their workers run this as their main module.

Paddle 2.6 exports the symbols of a zlib of its own. The system's zlib would bind to those at its first use, which is
the import of pyclipper, and crash. Using it first binds it to itself.
"""

import gc
import os
import zlib

zlib.decompress(zlib.compress(b"psenet"))

#: Set for a rank, and not for its children.
RANK_VARIABLE = "PSENET_STARTING_RANK"
if __name__ == "__mp_main__" and os.environ.pop(RANK_VARIABLE, ""):
    gc.disable()  # until `run_rank` has its work. Imports make many objects, and hardly any garbage
