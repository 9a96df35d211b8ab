"""Keeps replies of the Responses API, so that later requests can refer to them."""
