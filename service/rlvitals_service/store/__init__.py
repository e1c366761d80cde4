"""The database: the only truth. One implementation serves SQLite and PostgreSQL."""
