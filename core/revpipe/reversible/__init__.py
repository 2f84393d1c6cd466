"""Where release 0.1.0 kept its modules. A model that was pickled whole names them by this path."""
