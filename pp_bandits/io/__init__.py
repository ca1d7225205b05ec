"""Tables, logs and stored files."""
