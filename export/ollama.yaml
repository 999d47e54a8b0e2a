# A Modelfile for Ollama, over the export's first GGUF build, or over q8_0 if it has none.
format: ollama
template: null # A Go template file of your own, for a family that localrl does not know.
parameters: # Added to the recipe's context length and temperature, or put in their place.
  top_k: 0 # Training and evaluation sample from the whole distribution. Ollama's defaults would cut it.
  top_p: 1.0
  min_p: 0.0
  repeat_penalty: 1.0
