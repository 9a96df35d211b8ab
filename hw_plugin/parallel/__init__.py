"""One engine on several ranks: collectives, liveness, and two-batch overlap."""
