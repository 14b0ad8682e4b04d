"""The PLE ops, in portable Triton."""
