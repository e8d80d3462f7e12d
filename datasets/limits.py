"""Bounds far above any real data. Input past one is refused before memory is spent on it."""

#: A 5000x7000 scan has 35 million.
MAX_PIXELS = 160_000_000
#: Far beyond the side of any image, and within what float32 holds exactly.
MAX_COORDINATE = 1_000_000
MAX_POINTS = 10_000
MAX_INSTANCES = 50_000
#: Of JSON and XML.
MAX_DEPTH = 200
MAX_LINE_CHARACTERS = 2**25
#: Of a JSON, XML or MATLAB file, which is read whole. SynthText's gt.mat has 1.9 GB.
MAX_DOCUMENT_BYTES = 2**32
MAX_ZIP_MEMBERS = 2_000_000
MAX_ZIP_MEMBER_BYTES = 2**28
MAX_ZIP_BYTES = 2**33
