"""Feature recovery attacks by the server, against deployed sites with the default policy."""
