"""Layers: how each kind runs forward, what a policy keeps of it, and how it gets its graph back."""
