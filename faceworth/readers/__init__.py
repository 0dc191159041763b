"""Input formats: detecting them, listing their samples and reading their images."""
