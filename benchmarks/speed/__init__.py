"""Measures psenet against the plain baseline and PaddleOCR. docs/performance.md gives the method.

python -m benchmarks.speed [--only KEY ...] [--data DIR]
"""
