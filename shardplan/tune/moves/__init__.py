"""The moves. ``shardplan.tune`` says what a move is, and lists them in their order."""
