"""The same files as the full package has."""

import runpy

runpy.run_path("../setup.py", {"ROOT": "../"})
