"""GGUF files. vLLM is given a folder with the configuration and the tokenizer that a file
describes, and the file's tensors under transformers' names.
"""
