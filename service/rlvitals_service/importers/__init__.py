"""Reading past runs from files."""
