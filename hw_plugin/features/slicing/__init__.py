"""Encodes an image a slice of time at a go, between steps, so that other requests keep flowing."""

from hw_plugin.config.features import Feature

SLICING = Feature(
    "encoding in slices",
    policies=[f"{__name__}.policy:EncoderSlices"],
    worker=[f"{__name__}.encoder_runner:SlicedEncoding"],
)
