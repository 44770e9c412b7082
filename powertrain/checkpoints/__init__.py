"""The one checkpoint format of every engine: safetensors files and a JSON manifest."""
