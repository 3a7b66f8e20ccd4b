"""The model and training loop of ``thinwire demo``. The benchmarks use them too."""
