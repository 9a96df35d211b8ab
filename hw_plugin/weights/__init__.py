"""Loads, rounds, packs and saves quantized weights.

vLLM builds every model as if it were unquantized, and its own code shards and fuses the weights:
1. A reader in `formats/` presents each stored matrix as a Source behind a LazyWeight, which
   has the shape of the floats and holds no values.
2. The model slices it and copies it into a parameter. copies.py notes which rows go where.
3. assembly.py packs those rows in the format that they came in, or rounds them (online.py).
loader.py puts these steps around whichever of vLLM's loaders is in use.
"""
