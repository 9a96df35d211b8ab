"""One reader for each format of quantized safetensors checkpoint. `readers.py` lists them."""
