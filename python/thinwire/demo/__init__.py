"""The model and training text of ``thinwire demo``. The examples also use them."""
