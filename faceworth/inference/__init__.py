"""From image files to faces, embeddings and SER-FIQ: the only package that runs a network."""
