"""The review page: selecting the suspects of a run, reading their faces, and rendering both as one HTML file."""
