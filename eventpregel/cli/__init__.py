"""The `eventpregel` command. `main` lists the commands, which all print through `terminal`."""
