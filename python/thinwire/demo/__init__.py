"""The model and training loop of ``thinwire demo``. The examples and benchmarks use them too."""
