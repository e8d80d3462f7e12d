import sys

from psenet.launcher.commands import main

if __name__ == "__main__":
    sys.exit(main())
