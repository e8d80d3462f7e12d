"""Watching a run: what evaluation leaves for it, the live dashboards, and the report. None of it needs Paddle."""
