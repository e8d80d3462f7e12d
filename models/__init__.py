"""Text detectors, from an image to polygons. Start at `families`.

families      what differs between detectors, behind one interface; `pse/` and `db/` are its two sides
preprocess    images to the network's input: `to_input` for one image, `normalise` for a training batch
backbones     images to four feature maps, which `fpn` turns into a pyramid for a family's head
postprocess   labelled pixels to polygons
paddleocr     a network with the input and the output that PaddleOCR expects, for export
ops/          plain layers, BatchNorm's modes, and `tune`, which gives a network its fast form for a device
weights/      weight files, and how they are fitted to a model
"""
