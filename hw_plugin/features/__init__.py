"""One package or file for each feature, with its API, engine and worker parts side by side."""
