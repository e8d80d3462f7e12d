"""One self-contained HTML page about one run or several. It reads only their folders, and runs no script."""

from psenet.launcher.reports.history import read_runs
from psenet.launcher.reports.page import render_page

__all__ = ["read_runs", "render_page"]
