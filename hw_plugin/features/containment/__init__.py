"""An error in a step fails only the requests that it belongs to."""
