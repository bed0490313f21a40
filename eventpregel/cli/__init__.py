"""The `eventpregel` command. `main` lists the commands, which all print through `terminal`.

It may use every other package, and none of them uses it.
"""
