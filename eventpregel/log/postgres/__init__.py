"""The log on PostgreSQL. Only this package imports psycopg, which is optional."""
