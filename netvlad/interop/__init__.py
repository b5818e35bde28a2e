"""Files for other tools: embeddings, ONNX, and the weights of other NetVLAD code."""
