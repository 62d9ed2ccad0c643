"""From evidence to findings and a verdict. One file for each family of causes."""
