"""Integration with ``torch.distributed``: rendezvous, the engine and the backend."""
