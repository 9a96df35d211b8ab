"""The API server: access, limits, routing by rank, metrics, shutdown and transcripts."""
