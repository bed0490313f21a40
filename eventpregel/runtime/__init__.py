"""The run as an I/O-free state machine, and the drivers that give it threads or asyncio."""
