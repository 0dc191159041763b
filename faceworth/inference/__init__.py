"""The engine that turns image files into faces, embeddings and scores, and the backends that run its networks."""
