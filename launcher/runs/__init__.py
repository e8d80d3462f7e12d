"""The run folder, written so that a kill at any instant leaves a checkpoint that loads.

Three files cannot be replaced at once. So each checkpoint is first written whole as a generation, a folder
that is renamed into place, and only then published under the three top-level names. A resume takes the newest
one whose checksums hold.
"""
