"""Agent graphs on an append-only event log."""
