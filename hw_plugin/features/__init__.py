"""One folder or file for each feature, with its scheduler's half beside its worker's half."""
