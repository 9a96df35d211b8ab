"""The multimodal encoder on instances of its own, and the hand-over of its outputs."""
