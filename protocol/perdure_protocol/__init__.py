"""Every record that is stored or sent. A change to a key, tag or default changes the format."""
