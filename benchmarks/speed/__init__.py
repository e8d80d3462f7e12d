"""Measures psenet against PyTorch, ONNX Runtime, OpenVINO, PaddleOCR and a plain baseline.

benchmarks/README.md gives the method.

python -m benchmarks.speed [--only KEY ...] [--data DIR] [--other CHECKOUT]
"""
