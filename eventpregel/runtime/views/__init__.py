"""What streams and `get_state` show. It reads projections, and appends no event."""
