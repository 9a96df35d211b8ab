"""What the API server runs with no feature: access, limits, and the features' middleware."""
