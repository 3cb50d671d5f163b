"""The requests, replies and identities that the server and the sites exchange."""
