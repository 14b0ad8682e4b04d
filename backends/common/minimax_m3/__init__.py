"""The MiniMax-M3 indexer on Hopper."""
