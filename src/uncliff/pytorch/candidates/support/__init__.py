"""Parts that several candidates are built from."""
