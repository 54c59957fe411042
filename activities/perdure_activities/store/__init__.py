"""Where Perdure keeps what does not belong in a history. Importing it loads no database code."""
