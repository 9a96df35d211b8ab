"""What a feature implements to take part in a step: in the scheduler, and in the worker."""
