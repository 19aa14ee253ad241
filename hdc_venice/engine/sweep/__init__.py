"""The command `sweep`: several configs over several seeds, and one table of their results."""
