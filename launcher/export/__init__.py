"""Export folders: a graph for Paddle Inference or ONNX Runtime, and the settings that go with it."""
