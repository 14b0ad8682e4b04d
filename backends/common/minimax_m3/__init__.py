"""The MiniMax-M3 indexer in Triton."""
