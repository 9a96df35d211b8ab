"""The API server's side of embedding, scoring and classifying."""
