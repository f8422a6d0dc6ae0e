"""Deep captures: what one is, when it is due, and a module for each tool."""
