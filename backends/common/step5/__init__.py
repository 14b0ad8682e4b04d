"""Kernels of the Step5 indexer."""
