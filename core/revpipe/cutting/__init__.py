"""A user's model as a list of layers, and those layers' parameters and buffers."""
