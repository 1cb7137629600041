"""GGUF files for llama.cpp and Ollama. Only `steps` and `vocabulary` need the gguf package."""
