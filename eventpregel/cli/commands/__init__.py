"""The commands, by purpose. `cli.main` lists them, and the rest of `cli` is what they share."""
