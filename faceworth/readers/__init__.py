"""Detecting input formats, listing their samples and reading their images.

`reader` defines the interface of a format, `formats` has the implementations, and `registry` lists them. Other
packages start at `inputs` (detection), `listing` (samples) and `images` (bytes).
"""
