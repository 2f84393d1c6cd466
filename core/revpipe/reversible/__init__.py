"""The reversible modules that users build models from."""
