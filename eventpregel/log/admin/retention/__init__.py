"""Taking threads out of a log: `archiving` moves them to an `archive`, `erase` destroys them."""
