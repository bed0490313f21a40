"""The eventpregel command."""
