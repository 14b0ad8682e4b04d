"""Adapters for the calls on which an AITER kernel gives our result. Each module imports its part of AITER."""
