"""A report as a table, as JSON and as HTML."""
